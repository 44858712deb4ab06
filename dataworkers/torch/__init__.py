"""A drop-in for torch's DataLoader: `from dataworkers.torch import DataLoader`."""

from dataworkers.device import extra

extra("torch", "dataworkers.torch")

from dataworkers.torch.loader import DataLoader  # noqa: E402

__all__ = ["DataLoader"]
