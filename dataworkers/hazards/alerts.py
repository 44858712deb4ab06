"""A loader's warnings about its user's code, each given once."""

from __future__ import annotations

import logging

log = logging.getLogger("dataworkers")


class Alerts:
    def __init__(self, name: str) -> None:
        self.name = name
        self.given: dict[str, object] = {}

    def warn(self, topic: str, message: str) -> None:
        mine = object()
        if self.given.setdefault(topic, mine) is mine:  # one step, as any thread may get here
            log.warning("%s: %s", self.name, message)
