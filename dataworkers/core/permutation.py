"""Keyed shuffles that need no table.

They use integer arithmetic only, not NumPy's generators, whose streams may change between
versions. Saved states depend on every constant here.
"""

from __future__ import annotations

import enum
import hashlib
import struct

import numpy as np
from numpy.typing import NDArray

_SORTED_UP_TO = 1 << 18
_ROUNDS = 6
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MIX_A = np.uint64(0xBF58476D1CE4E5B9)
_MIX_B = np.uint64(0x94D049BB133111EB)


class Use(enum.IntEnum):
    """Keeps the shuffles of one epoch independent of each other."""

    ORDER = 0
    BUFFER_SLOTS = 1
    BUFFER_REST = 2
    POOL = 3
    BUCKETS = 4
    GLOBALS = 5
    SOURCE = 6
    ROUND = 7
    WINDOW = 8
    PARTS = 20


def make_key(use: Use, *numbers: int) -> int:
    packed = struct.pack(f"<{len(numbers) + 1}Q", use, *numbers)
    return int.from_bytes(hashlib.blake2b(packed, digest_size=8).digest(), "little")


def random_words(key: int, start: int, stop: int) -> NDArray[np.uint64]:
    """Words `start` to `stop` of the SplitMix64 sequence seeded with `key`. No two are equal."""
    return scrambled(np.arange(start + 1, stop + 1, dtype=np.uint64), key)


def scrambled(words: NDArray[np.uint64], key: int) -> NDArray[np.uint64]:
    """Turn each word into one that looks random, in place."""
    words *= _GOLDEN
    words += np.uint64(key)
    for shift, factor in ((30, _MIX_A), (27, _MIX_B)):
        words ^= words >> np.uint64(shift)
        words *= factor
    words ^= words >> np.uint64(31)
    return words


class Permutation:
    """A shuffle of `range(size)`, any stretch of which costs only its own length.

    A Feistel network mixes too little on a few bits, so small sizes sort random words instead,
    which for them is also quicker.
    """

    def __init__(self, size: int, key: int) -> None:
        self._size = size
        self._key = key
        self._round_keys = [] if size <= _SORTED_UP_TO else list(random_words(key, 0, _ROUNDS))
        self._table: NDArray[np.int64] | None = None

    def take(self, start: int, stop: int) -> NDArray[np.int64]:
        if self._size <= _SORTED_UP_TO:
            if self._table is None:
                # Each word carries its number in its low bits: sort is far quicker than argsort.
                low = np.uint64(_SORTED_UP_TO - 1)
                words = random_words(self._key, 0, self._size) & ~low
                words |= np.arange(self._size, dtype=np.uint64)
                words.sort()
                self._table = (words & low).view(np.int64)
            return self._table[start:stop]
        return self.at(np.arange(start, stop, dtype=np.int64))

    def at(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        if self._size <= _SORTED_UP_TO:
            return self.take(0, self._size)[places]
        values = self._encipher(places.view(np.uint64))
        # The cipher permutes a power of two. Following a cycle until it is back in range turns
        # that into a permutation of the range.
        size = np.uint64(self._size)
        outside = np.flatnonzero(values >= size)
        while len(outside):
            again = self._encipher(values[outside])
            values[outside] = again
            outside = outside[again >= size]
        return values.view(np.int64)

    def item(self, place: int) -> int:
        """`at` for one place, in Python's integers, which for that are far quicker than NumPy."""
        if self._size <= _SORTED_UP_TO:
            return int(self.take(place, place + 1).item())
        bits, word = (self._size - 1).bit_length(), 2**64 - 1
        mix_a, mix_b = int(_MIX_A), int(_MIX_B)
        while True:
            left_bits, right_bits = bits - bits // 2, bits // 2
            left, right = divmod(place, 1 << right_bits)
            for round_key in self._round_keys:
                mixed = (right + int(round_key)) * mix_a & word
                mixed = (mixed ^ mixed >> 32) * mix_b & word
                left, right = right, left ^ mixed >> 64 - left_bits
                left_bits, right_bits = right_bits, left_bits
            if (place := left << right_bits | right) < self._size:
                return place

    def _encipher(self, values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        bits = (self._size - 1).bit_length()
        left_bits, right_bits = bits - bits // 2, bits // 2
        left = values >> np.uint64(right_bits)
        right = values & np.uint64((1 << right_bits) - 1)
        for round_key in self._round_keys:
            mixed = right + round_key
            mixed *= _MIX_A
            mixed ^= mixed >> np.uint64(32)
            mixed *= _MIX_B
            mixed >>= np.uint64(64 - left_bits)
            mixed ^= left
            left, right = right, mixed
            left_bits, right_bits = right_bits, left_bits
        right |= left << np.uint64(right_bits)
        return right
