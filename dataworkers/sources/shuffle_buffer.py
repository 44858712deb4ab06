"""Shuffles a stream through a buffer of fixed size."""

from __future__ import annotations

from typing import Any

from dataworkers.core.permutation import Permutation, Use, make_key, random_words

Item = tuple[int, Any]  # a position in the source, and what stood there


class ShuffleBuffer:
    """Each new item pushes out a random one of the `capacity` before it."""

    def __init__(self, capacity: int, *key: int) -> None:
        self._capacity = capacity
        self._key = key
        self._items: list[Item] = []
        self._slots: list[int] = []
        self._drawn = 0
        self._draining = False

    def swap(self, item: Item) -> Item | None:
        if len(self._items) < self._capacity:
            self._items.append(item)
            return None
        if not self._slots:
            key = make_key(Use.BUFFER_SLOTS, *self._key)
            self._slots = random_words(key, self._drawn, self._drawn + 1024).tolist()
            self._drawn += 1024
        slot = self._slots.pop() % self._capacity
        item, self._items[slot] = self._items[slot], item
        return item

    def drain(self) -> Item | None:
        if not self._draining:
            count = len(self._items)
            order = Permutation(count, make_key(Use.BUFFER_REST, *self._key)).take(0, count)
            self._items = [self._items[slot] for slot in order.tolist()]
            self._draining = True
        return self._items.pop() if self._items else None
