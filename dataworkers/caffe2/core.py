"""Name scopes, and nets with Caffe2's unique names."""

from __future__ import annotations

import itertools
from types import SimpleNamespace

from dataworkers.nets import net
from dataworkers.nets.names import name_scope as NameScope

__all__ = ["NameScope", "Net"]

_claims: dict[str, object] = {}


class Net(net.Net):
    """A net whose name gets a suffix if another has had it, so that `RunNet(name)` is clear."""

    def __init__(self, name: str = "net") -> None:
        super().__init__(name)
        claim, suffixes = object(), itertools.count(1)
        while _claims.setdefault(self.name, claim) is not claim:
            self.name = f"{name}_{next(suffixes)}"

    def Proto(self) -> SimpleNamespace:
        return SimpleNamespace(name=self.name)

    def Name(self) -> str:
        return self.name
