"""The ways in which samples are joined into a batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from dataworkers.assembly.axes import Axes
from dataworkers.assembly.memory import Recycler
from dataworkers.assembly.samples import stack_samples
from dataworkers.assembly.stacker import Stacker
from dataworkers.core.items import Items
from dataworkers.core.results import BatchCounts
from dataworkers.core.scope import Indices, Scope

if TYPE_CHECKING:
    from dataworkers.work.samples import Samples
    from dataworkers.work.user_code import UserCode


class Collator:
    """This base stacks each field along its batch axis."""

    def __init__(self, axes: Axes) -> None:
        self.axes = axes

    def join(self, samples: list[Any], scope: Scope, memory: Recycler, indices: Indices) -> Any:
        """One batch of samples that nobody else holds. Filler has the index -1 in `indices`."""
        return stack_samples(samples, scope.indices, self.axes)

    def fetch_and_join(self, code: UserCode, scope: Scope) -> tuple[Any, int] | None:
        """The batch of the items of `scope` and its bytes, if there is a shorter way to it."""
        return None

    def prepare(self, block: Samples) -> Samples:
        """Work out, on a worker, whatever the batcher must know of these samples."""
        return block

    def counts(self, samples: list[Any], indices: Indices) -> BatchCounts | None:
        """What the stats should count of a batch of these samples. Filler has the index -1."""
        return None

    def filler_slots(self, index: int) -> int | None:
        """The rows of a batch that holds only copies of this item, if they depend on the item."""
        return None


class UserCollator(Collator):
    def __init__(self, collate: Callable[[list[Any]], Any]) -> None:
        super().__init__(0)
        self._collate = collate

    def join(self, samples: list[Any], scope: Scope, memory: Recycler, indices: Indices) -> Any:
        return self._collate(samples)


class StackingCollator(Collator):
    """Copies each sample into its batch as it comes, unless some may have to be skipped."""

    # Only a guess that saves checks, so workers may overwrite each other's.
    _likely_stacker: Stacker | None = None

    def __getstate__(self) -> dict[str, Axes]:
        return {"axes": self.axes}

    def fetch_and_join(self, code: UserCode, scope: Scope) -> tuple[Any, int] | None:
        if code.max_skips:
            return None
        if isinstance(scope.indices, np.ndarray):  # user code gets Python's numbers
            scope.indices = scope.indices.tolist()
        source, keys = code.lookup(scope)
        return self._stack(code.items(scope, source, keys), code.memory)

    def join(self, samples: list[Any], scope: Scope, memory: Recycler, indices: Indices) -> Any:
        if self._likely_stacker is not None and not self._likely_stacker.exact:
            return super().join(samples, scope, memory, indices)  # a stacker would copy once more
        return self._stack(Items(scope, samples, range(len(samples))), memory)[0]

    def _stack(self, items: Items, memory: Recycler) -> tuple[Any, int]:
        first, stacker = items.first(), self._likely_stacker
        made = stacker.stack(first, items, memory) if stacker else None
        if made is None:
            stacker = self._likely_stacker = Stacker(first, self.axes)
            made = stacker.stack(first, items, memory)
            assert made is not None
        return made
