"""A loader in the form that Keras 3 takes: `model.fit(Dataset(loader), shuffle=False)`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dataworkers.core.callers import callers
from dataworkers.core.libraries import require
from dataworkers.loader import Info, Loader

__all__ = ["Dataset"]

keras = require("keras", "keras", "dataworkers.keras")


@dataclass(frozen=True)
class PlaceInFit:
    """Where a `fit` stands with a dataset as it begins to train or validate on it."""

    passes: int  # The passes before this one, counted from epoch 0 even if the fit began later.
    first: bool  # Whether this call of `fit` has yet to use the dataset.
    resumed: bool  # Whether the fit began after epoch 0.


def place_in_fit(dataset: Dataset) -> PlaceInFit | None:
    """Find where the running `fit` stands with this dataset.

    Keras tells a dataset no epoch number, so this reads the variables of that call.

    It gives None for any other pass: Keras's look at a first batch, or the user's own `evaluate`.
    """
    calls: dict[str, dict[str, Any]] = {}
    for module, frame in callers():
        name = frame.f_code.co_name
        if name in ("fit", "evaluate", "predict") and module.startswith("keras."):
            calls.setdefault(name, frame.f_locals)
        if "fit" in calls:
            break
    fit = calls.pop("fit", {})
    training = not calls and fit.get("x") is dataset
    validating = calls.get("evaluate", {}).get("use_cached_eval_dataset", False)
    if "epoch" not in fit or not (training or validating):
        return None

    def passes_before(epoch: int) -> int:
        passes = 0
        if fit["x"] is dataset:  # With steps_per_epoch, a pass lasts for several epochs.
            epochs_per_pass = math.ceil(len(dataset) / (fit["steps_per_epoch"] or len(dataset)))
            passes += math.ceil(epoch / epochs_per_pass)
        if fit.get("val_x") is dataset:
            frequency = fit["validation_freq"]
            if isinstance(frequency, int):
                passes += epoch // frequency
            else:
                passes += len({number for number in frequency if 0 < number <= epoch})
        return passes

    epoch, initial = fit["epoch"], fit["initial_epoch"]  # BackupAndRestore has set that by now.
    if training:
        return PlaceInFit(passes_before(epoch), epoch == initial, initial > 0)
    if fit["x"] is dataset:
        return PlaceInFit(passes_before(epoch) + 1, False, initial > 0)
    passes = passes_before(epoch)
    return PlaceInFit(passes, passes == passes_before(initial), initial > 0)


class Dataset(keras.utils.PyDataset):  # type: ignore[misc,name-defined]
    """Gives Keras the batches of a `dw.Loader`.

    Each of Keras's passes is one whole epoch of `loader`, which must have a `len`.

    A generator would not do: Keras reads ahead of one, and drops those batches between passes.
    A `fit` that resumes at a later epoch gets the orders that an uninterrupted one would have.
    """

    def __init__(self, loader: Loader) -> None:
        super().__init__()
        len(loader)  # A loader with no length raises here, rather than inside Keras.
        self._loader = loader
        self._batches: Iterator[tuple[Any, Info]] = iter(())
        self._next_step = 0
        self._left_at = loader.epoch  # The loader's epoch after this dataset's last pass.
        self._origin: int | None = None  # The loader's epoch at pass 0 of the latest fit.
        self._next_in_fit = loader.epoch  # A look at a batch or an `evaluate` does not move it.
        self._due: int | None = None  # The loader's epoch if this epoch of a fit begins a pass.
        self._was_moved = False  # It is true if the user has set the epoch since a fit's last pass.

    def __len__(self) -> int:
        return len(self._loader)

    def on_epoch_begin(self) -> None:
        place = place_in_fit(self) if len(self) else None
        if place is None:
            return
        self._notice_move()
        epoch, is_new = self._next_in_fit, self._origin is None
        if is_new and place.resumed and epoch < place.passes:
            self._origin = epoch  # The user has not resumed the loader, so the passes are skipped.
        elif self._origin is None or self._was_moved or (place.first and not place.resumed):
            self._origin = epoch - place.passes
        self._left_at, self._was_moved = self._loader.epoch, False
        self._due = max(0, self._origin + place.passes)

    def on_epoch_end(self) -> None:
        self._due = None  # With steps_per_epoch, an epoch may have begun no pass.

    def _notice_move(self) -> None:
        if self._loader.epoch != self._left_at:
            self._next_in_fit, self._was_moved = self._loader.epoch, True

    def __getitem__(self, step: int) -> Any:
        if step == 0:
            self._notice_move()
            if self._due is not None:
                self._loader.set_epoch(self._due)
                self._next_in_fit, self._due = self._due + 1, None
            self._left_at = self._loader.epoch + 1
            self._batches = self._loader.with_info()
        elif step != self._next_step:
            raise ValueError(
                "Keras asked for batches out of order; pass shuffle=False to fit, and "
                "shuffle=True to the loader"
            )
        self._next_step = step + 1
        batch, info = next(self._batches)
        if not info.mask.all():
            raise ValueError('Keras would count filler as data; use last="keep" or "drop"')
        return batch
