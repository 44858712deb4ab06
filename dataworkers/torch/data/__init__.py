"""torch's DataLoader, with the same bytes: `from dataworkers.torch.data import DataLoader`."""

from dataworkers.core.public import claim_public_names
from dataworkers.torch.data.huggingface import integrate
from dataworkers.torch.data.loader import DataLoader

StatefulDataLoader = DataLoader  # torchdata's name

__all__ = ["DataLoader", "StatefulDataLoader", "integrate"]

claim_public_names(__name__)
