"""Has Accelerate, and the Trainer that is built on it, run and checkpoint our loaders.

tests/torch_layer/test_huggingface.py checks the names that this relies on.
"""

from __future__ import annotations

from typing import Any

from dataworkers.torch.data.huggingface.accelerator import integrate_accelerator
from dataworkers.torch.data.huggingface.trainer import TrainerIntegration


def integrate(owner: Any) -> None:
    """Have an `Accelerator` or a `Trainer` run its loaders on dataworkers, and save their places.

    Call it before `prepare` or `train`. They then take a `dw.Loader` too, and give each rank its
    own rows of it. `save_state` and the Trainer's checkpoints hold a file for each process, from
    which a run resumes at the exact batch.
    """
    accelerator = getattr(owner, "accelerator", owner)
    if not hasattr(accelerator, "prepare_data_loader"):
        raise TypeError(f"integrate takes an Accelerator or a Trainer, not {type(owner).__name__}")
    if owner is accelerator or "_save_rng_state" in vars(owner):  # The latter is wrapped already.
        integrate_accelerator(accelerator)
    else:
        TrainerIntegration(owner)
