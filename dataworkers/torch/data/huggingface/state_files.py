"""The files in a checkpoint that hold the loaders' states, one for each loader and process."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import torch

from dataworkers.torch.data.huggingface.prepared import PreparedLoader


def state_file(folder: str, number: int, rank: int) -> Path:
    return Path(folder, f"dataworkers_{number}_rank_{rank}.bin")


def read_state(folder: str, number: int, rank: int) -> Any:
    """Some scripts save on the first process alone, whose file then serves for all."""
    for file in (state_file(folder, number, rank), state_file(folder, number, 0)):
        if file.exists():
            return torch.load(file, weights_only=True)
    return None


def load_state(loader: PreparedLoader, folder: str, number: int, rank: int) -> Any:
    """Returns the state, or None if the checkpoint has none."""
    if (state := read_state(folder, number, rank)) is None:
        warnings.warn(
            f"{folder} holds no state of loader {number}, so it resumes only by skipping batches, "
            "as the Trainer does and skip_first_batches can",
            stacklevel=2,
        )
    else:
        loader.load_state_dict(state)
    return state
