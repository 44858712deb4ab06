"""dataworkers for torch. `DataLoader` is the class of `dataworkers.torch.data`."""

from dataworkers.core.libraries import require

require("torch", "torch", "dataworkers.torch")

from dataworkers.torch.data import DataLoader  # noqa: E402
from dataworkers.torch.packing import causal_lm  # noqa: E402

__all__ = ["DataLoader", "causal_lm"]
