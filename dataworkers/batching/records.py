"""The collator for records that come straight from one of our formats."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dataworkers.assembly.memory import Recycler
from dataworkers.assembly.records import batch_of_records
from dataworkers.batching.collators import Collator
from dataworkers.batching.fields import is_sequence
from dataworkers.batching.pad import Pad
from dataworkers.core.scope import Indices, Scope


class RecordCollator(Collator):
    """Joins dicts as the columns of a table. `usual` gets other records, and what `pad` pads.

    Each of `finders` gives the keys that hold numbers in a source, which nulls alone do not show.
    """

    def __init__(
        self, usual: Collator, pad: Pad | None, finders: Sequence[Callable[[], set[str]]]
    ) -> None:
        super().__init__(0)
        self._usual, self._pad, self._finders = usual, pad, finders
        self._number_keys: set[str] | None = None

    def join(self, samples: list[Any], scope: Scope, memory: Recycler, indices: Indices) -> Any:
        if set(map(type, samples)) != {dict}:
            return self._usual.join(samples, scope, memory, indices)
        if self._pad is None:
            return self._with_nan(batch_of_records(samples, scope.indices))
        keys = list({key: None for sample in samples for key in sample})
        padded = [key for key in keys if any(_may_be_padded(s.get(key)) for s in samples)]
        named = [*self._pad.fields, *(self._pad.value if type(self._pad.value) is dict else ())]
        if not set(named) <= set(keys):  # They are positions, or mistakes that Pad will name.
            return self._usual.join(samples, scope, memory, indices)
        padded = [key for key in keys if key in named or (key in padded and not self._pad.fields)]
        parts = [{key: sample.get(key) for key in padded} for sample in samples]
        batch = self._usual.join(parts, scope, memory, indices) if padded else {}
        for key in keys - batch.keys():
            batch[key] = batch_of_records([s.get(key) for s in samples], scope.indices, (key,))
        return self._with_nan({key: batch[key] for key in keys})

    def _with_nan(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Turn each column of nothing but nulls into NaN, if its source holds numbers there."""
        for key, column in batch.items():
            if type(column) is list and all(value is None for value in column):
                if self._number_keys is None:
                    self._number_keys = {name for find in self._finders for name in find()}
                if key in self._number_keys:
                    batch[key] = np.full(len(column), np.nan)
        return batch


def _may_be_padded(value: Any) -> bool:
    return any(map(_may_be_padded, value.values())) if type(value) is dict else is_sequence(value)
