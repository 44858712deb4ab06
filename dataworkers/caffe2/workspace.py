"""Caffe2's functions on one default workspace."""

from __future__ import annotations

from typing import Any

from dataworkers.assembly.copies import snapshot
from dataworkers.coordination.coordinator import net_of
from dataworkers.core.checks import whole_number
from dataworkers.nets.net import Net
from dataworkers.nets.workspace import Workspace

__all__ = [
    "Blobs", "CreateNet", "FeedBlob", "FetchBlob", "HasBlob", "ResetWorkspace", "RunNet",
    "RunNetOnce",
]  # fmt: skip

_workspace = Workspace()
_nets: dict[str, Net] = {}


def ResetWorkspace() -> bool:
    _workspace.clear()
    _nets.clear()
    return True


def FeedBlob(name: str, arr: Any) -> bool:
    """Store a copy of `arr`. As in Caffe2, a string is stored as bytes."""
    _workspace[name] = arr.encode() if isinstance(arr, str) else snapshot(arr)
    return True


def FetchBlob(name: str) -> Any:
    """Return a copy of the blob."""
    return snapshot(_workspace[name])


def HasBlob(name: str) -> bool:
    return name in _workspace


def Blobs() -> list[str]:
    return sorted(_workspace)


def CreateNet(net: Any, overwrite: bool = False) -> bool:
    """Let `RunNet` find `net` by its name."""
    net = net_of(net)
    if _nets.get(net.name, net) is not net and not overwrite:
        raise ValueError(f"another net is named {net.name!r}; pass overwrite=True to replace it")
    _nets[net.name] = net
    return True


def RunNetOnce(net: Any) -> bool:
    _workspace.run(net_of(net))
    return True


def RunNet(name: Any, num_iter: int = 1) -> bool:
    """Run a net, or the one that `CreateNet` was given under this name."""
    if isinstance(name, str) and name not in _nets:
        raise KeyError(f"there is no net named {name!r}; call CreateNet(net) first")
    net = _nets[name] if isinstance(name, str) else net_of(name)
    for _ in range(whole_number("num_iter", num_iter, 0)):
        _workspace.run(net)
    return True
