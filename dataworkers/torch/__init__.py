"""Drop-ins for torch's DataLoader: `from dataworkers.torch.data import DataLoader`."""

from dataworkers.core.libraries import require

require("torch", "torch", "dataworkers.torch")

from dataworkers.torch.loader import DataLoader  # noqa: E402

__all__ = ["DataLoader"]
