"""Drop-ins for torch's DataLoader: `from dataworkers.torch.data import DataLoader`."""

from dataworkers.device import extra

extra("torch", "dataworkers.torch")

from dataworkers.torch.loader import DataLoader  # noqa: E402

__all__ = ["DataLoader"]
