"""The named arrays that nets run on."""

from __future__ import annotations

from collections import UserDict
from typing import Any, NoReturn

from dataworkers.errors import FetchTimeout, Stopped
from dataworkers.nets.net import Net, schedule_of
from dataworkers.nets.ops import Dequeue


class Workspace(UserDict[str, Any]):
    """Maps names to arrays, and runs nets on them."""

    def __init__(self) -> None:
        super().__init__()
        # For each net whose run was cut short, the number of its next op and the values it made.
        self._interrupted: dict[Net, tuple[int, dict[str, Any]]] = {}

    def run(self, net: Net) -> None:
        """Run each op once, in order. A missing input is reported before any batch is taken.

        If a queue op times out or is stopped or interrupted, the next run goes on from that op,
        so the batches that earlier ones took are not lost.
        """
        if not isinstance(net, Net):
            raise TypeError(f"a workspace runs a dw.Net, not {type(net).__name__}")
        first, made = self._interrupted.pop(net, (0, {}))
        values, (steps, releases) = self.data, schedule_of(net)
        ops = steps[first:]
        values.update(made)
        coming: set[str] = set()
        for op in ops:
            for name in op.inputs:
                if name not in values and name not in coming:
                    raise KeyError(
                        f"`{op}` in net {net.name!r} needs {name!r}, which no earlier op makes; "
                        f"set workspace[{name!r}] first"
                    )
            coming.update(op.outputs)
        for number, op in enumerate(ops, first):
            try:
                results = op.run(*[values[name] for name in op.inputs])
            except (FetchTimeout, Stopped, KeyboardInterrupt):
                if isinstance(op, Dequeue):
                    self._interrupted[net] = (number, made)
                raise
            for name, made[name] in zip(op.outputs, results, strict=True):
                values[name] = made[name]
            del results  # It would keep the released values alive during the next op.
            for name in releases[number]:
                del values[name], made[name]

    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(f"the workspace has no {name!r}; it has {list(self)}")

    def __repr__(self) -> str:
        return f"<Workspace with {list(self)}>"
