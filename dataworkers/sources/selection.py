"""Which records belong to one part of a split of `Shards`, decided for each record by itself."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from dataworkers.core.permutation import random_words, scrambled

if TYPE_CHECKING:
    from pyarrow import RecordBatch

_WHOLE = re.compile(r"-?[0-9]{1,20}")


class Selection(NamedTuple):
    """Keeps the records whose draw, a number from 0 to 1, is in its range."""

    low: float
    high: float
    key: int
    by: str | None  # the column that the draw depends on, in place of the record's place

    def keeps(self, salt: int, place: int, records: list[Any] | RecordBatch) -> NDArray[np.bool_]:
        """Say for each record whether it is kept.

        `salt` stands for their file, and `place` for the first of them in it.
        """
        if self.by is None:
            words = random_words(self.key ^ salt, place, place + len(records))
        else:
            words = scrambled(_words_of_column(records, self.by), self.key)
        draws = (words >> np.uint64(11)) / 2**53
        return (self.low <= draws) & (draws < self.high)


def _words_of_column(records: list[Any] | RecordBatch, name: str) -> NDArray[np.uint64]:
    if isinstance(records, list):
        if odd := [one for one in records if not isinstance(one, Mapping) or name not in one]:
            raise ValueError(f"split's by={name!r} is no key of the record {odd[0]!r:.200}")
        return np.array([_word_of(record[name]) for record in records], np.uint64)
    column = records[name]
    if str(column.type).startswith(("int", "uint")) and not column.null_count:
        return np.asarray(column).astype(np.uint64)
    if hasattr(column, "dictionary_decode"):
        column = column.dictionary_decode()
    coded = column.dictionary_encode(null_encoding="encode")
    words = np.array(list(map(_word_of, coded.dictionary.to_pylist())), np.uint64)
    return words.take(np.asarray(coded.indices, np.int64))


def _word_of(key: Any) -> int:
    """Turn a key into a number. 7, 7.0 and "7" give the same, as files may differ in that."""
    if isinstance(key, (float, np.floating)) and float(key).is_integer():
        key = int(key)
    text = "" if key is None else str(key)
    return int(text) % 2**64 if _WHOLE.fullmatch(text) else crc32(text.encode(errors="replace"))
