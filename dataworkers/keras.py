"""A loader in the form that Keras 3 takes: `model.fit(Dataset(loader), shuffle=False)`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from dataworkers.device import extra
from dataworkers.loader import Loader

__all__ = ["Dataset"]

keras = extra("keras", "dataworkers.keras")


class Dataset(keras.utils.PyDataset):  # type: ignore[misc,name-defined]
    """Each of Keras's passes is one whole epoch of `loader`, which must have a `len`.

    A generator would not do: Keras reads ahead of one, and drops those batches between passes.
    """

    def __init__(self, loader: Loader) -> None:
        super().__init__()
        len(loader)
        self._loader = loader
        self._batches: Iterator[Any] = iter(())
        self._expected = 0

    def __len__(self) -> int:
        return len(self._loader)

    def __getitem__(self, step: int) -> Any:
        if step == 0:
            self._batches = self._loader.with_info()
        elif step != self._expected:
            raise ValueError(
                "Keras asked for batches out of order; pass shuffle=False to fit, and "
                "shuffle=True to the loader"
            )
        self._expected = step + 1
        batch, info = next(self._batches)
        if not info.mask.all():
            raise ValueError('Keras would count filler as data; use last="keep" or "drop"')
        return batch
