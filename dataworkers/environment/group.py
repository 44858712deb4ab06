"""What the ranks of a job tell each other, through the group that its launcher has set up.

tests/ranks/test_agreement.py runs the private names of torch and JAX that this relies on.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
import zlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np

from dataworkers.environment.launcher import group_shard, torch_shard

_IMPORTED_AT = time.time()
_LONGEST_WAIT = timedelta(days=7)

_cpu_groups: dict[tuple[Any, Sequence[int]], Any] = {}
_is_inherited = False  # whether the group's connections are those of a parent process


def _note_fork() -> None:
    global _is_inherited
    _is_inherited = group_shard() is not None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def own_group() -> tuple[int, int] | None:
    """The rank and size of a group that this process may use."""
    data = sys.modules.get("torch.utils.data")
    return None if _is_inherited or (data and data.get_worker_info()) else group_shard()


def first_note(key: str, note: dict[str, Any]) -> dict[str, Any]:
    """Leave `note` under `key` unless another is there, and return the one that is."""
    key, text = f"dataworkers/{key}", json.dumps([time.time(), note])
    if torch_shard() is None:
        client = sys.modules["jax._src.distributed"].global_state.client
        with contextlib.suppress(RuntimeError):  # The key is taken.
            client.key_value_set(key, text)
        return dict(json.loads(client.key_value_try_get(key))[1])
    store = _store()
    first = store.compare_set(key, "", text).decode()
    if json.loads(first)[0] < _IMPORTED_AT:  # torchrun keeps its store when it restarts a job.
        first = store.compare_set(key, first, text).decode()
    return dict(json.loads(first)[1])


def _store() -> Any:
    return sys.modules["torch.distributed.distributed_c10d"]._get_default_store()


class Vote:
    """Counts the ranks that raise a flag. Every member must make its votes in the same order.

    With torch it runs on the CPU in a group of its own, so it never waits for a GPU, and one that
    is late does not disturb the model's collectives.
    """

    def __init__(self, flag: bool, members: Sequence[int] | None) -> None:
        """Prepare a vote among `members`, which are ranks of the job, or None for all of them."""
        self._flag, self._members = flag, members
        self._work: Any = None

    def share(self, timeout: float) -> float:
        """The share of the members whose flag is raised. After `TimeoutError`, ask again."""
        if (shard := torch_shard()) is None:
            from jax.experimental import multihost_utils

            return float(np.mean(multihost_utils.process_allgather(np.int32(self._flag))))
        torch, members = sys.modules["torch"], self._members or range(shard[1])
        # To torch, no time at all means no limit.
        patience = timedelta(seconds=min(max(timeout, 0.001), _LONGEST_WAIT.total_seconds()))
        try:
            if self._work is None:
                options = torch.distributed.AllreduceOptions()
                options.timeout = _LONGEST_WAIT
                group = _cpu_group(members, patience)
                self._flags = torch.tensor([int(self._flag)], device="cpu")
                self._work = group.allreduce([self._flags], options)
            self._work.wait(patience)
        except RuntimeError as error:
            if "timed out" in str(error).lower() or "timeout" in str(error).lower():
                raise TimeoutError from None
            raise
        return int(self._flags) / len(members)


def _cpu_group(members: Sequence[int], patience: timedelta) -> Any:
    distributed = sys.modules["torch.distributed"]
    key = distributed.group.WORLD, members
    if key in _cpu_groups:
        return _cpu_groups[key]
    name, rank = f"dataworkers/votes/{zlib.crc32(repr(members).encode())}", distributed.get_rank()
    # gloo would connect to the addresses that an earlier attempt has left in the store. So each
    # restart has its own keys, and the wait that may time out comes before gloo's.
    store = distributed.PrefixStore(f"{name}/{_store().add(name, 0)}", _store())
    store.set(f"rank {rank}", "is here")
    try:
        store.wait([f"rank {member}" for member in members], patience)
    except RuntimeError:
        store.delete_key(f"rank {rank}")
        raise
    group = distributed.ProcessGroupGloo(store, members.index(rank), len(members), _LONGEST_WAIT)
    _store().add(name, int(rank == members[0]))
    return _cpu_groups.setdefault(key, group)
