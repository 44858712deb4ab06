"""One pass of a DataLoader.

It does all that could draw a random number when torch's iterator would, on the same thread or
worker. Each worker has `prefetch_factor` requests, and gets another when a reply of its is taken.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import IterableDataset

from dataworkers.core.results import add_note
from dataworkers.torch.data import generators
from dataworkers.torch.data.marks import END, Mark
from dataworkers.torch.data.position import PassState
from dataworkers.torch.data.sampling import Sampling, index_sampler, own_generators, own_keys
from dataworkers.torch.data.team import WorkerTeam
from dataworkers.torch.data.worker import Handover, Reply, Request

if TYPE_CHECKING:
    from torch.utils.data import DataLoader


def _replay(loader: DataLoader[Any], standing: PassState, sampling: Sampling) -> dict[int, Any]:
    """Bring the sampler to its mark, and give the keys of the requests that it passes."""
    assert standing.sampler is not None
    with generators.preserved(generators.GLOBALS | own_generators(loader)):
        if loader.num_workers and standing.in_pass:
            iter(index_sampler(loader))
        batches = enumerate(sampling.replay(standing.sampler))
        return {number: batch[0] for number, batch in batches if number in standing.pending}


def restore_between_passes(loader: DataLoader[Any], standing: PassState) -> None:
    """Restore the sampler and the dataset from a state that was saved between two passes.

    The objects in this process are put back at once, so that a later `set_epoch` holds.
    """
    if standing.sampler is not None:
        _replay(loader, standing, Sampling(loader))
    if not loader.num_workers and standing.workers:
        _visit_dataset(loader, standing, {0: Handover(standing.workers[0], True)})


def mark_between_passes(loader: DataLoader[Any], standing: PassState) -> None:
    """Mark a map-style dataset in this process anew, as `set_epoch` may have changed it."""
    if not loader.num_workers and not isinstance(loader.dataset, IterableDataset):
        mark = _visit_dataset(loader, standing, {})
        standing.workers = {} if mark is None else {0: mark}


def _visit_dataset(
    loader: DataLoader[Any], standing: PassState, handovers: dict[int, Handover]
) -> Mark | None:
    """Give the mark of a dataset that has no workers, after any handover to it."""
    team = WorkerTeam(loader, standing.seed or 0, 0, {})
    team.handovers = handovers
    team.start()
    team.send(Request(standing.epoch, 0, None, fetches=False))
    reply = team.receive()
    team.stop()
    return reply.mark


class Pass:
    """Requests and delivers the batches of one epoch.

    It holds no reference to its loader, so that dropping that ends persistent workers.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        standing: PassState,
        team: WorkerTeam | None,
        warned: dict[str, object],
    ) -> None:
        """Begin the epoch of `standing`, or go on with it, on the workers of `team` or new ones."""
        self.standing = standing
        self.ended = False
        # Once Ctrl-C has broken this pass, only another can go on from `standing`.
        self.is_broken = False
        self.drew_from: set[str] = set()  # the global generators that decide the order
        self._count: int = loader.num_workers
        self._window: int = self._count * (loader.prefetch_factor or 0)
        self._persistent: bool = loader.persistent_workers
        self._batched = loader.batch_sampler is not None
        self._sampling = None if isinstance(loader.dataset, IterableDataset) else Sampling(loader)
        self._reply: Reply | None = None  # It has been received, and not yet delivered.
        # Each worker of an iterable dataset numbers its own requests.
        self._next_number: dict[int, int] = {}
        self._to_skip = 0
        # While the pass waits for a worker, this is the number of replies taken before.
        self._waits_after: int | None = None
        self._steps = 0
        # With no workers, a step draws from the caller's generators, and Ctrl-C must undo that.
        self._drawn_in_steps = {} if self._count else generators.GLOBALS | own_generators(loader)
        self._is_resumed = standing.in_pass
        if self._is_resumed:
            self._replay_sampler(loader)
        else:
            self._begin_sampler(loader)
        assert standing.seed is not None and standing.base_seed is not None
        self.team = team or WorkerTeam(loader, standing.seed, standing.base_seed, warned)
        if team is None:
            self._start_team(loader)
        standing.draws = {}

    # Beginning

    def _start_team(self, loader: DataLoader[Any]) -> None:
        standing = self.standing
        self.team.handovers = {
            worker_id: Handover(mark, self._is_resumed or self._count > 0)
            for worker_id, mark in standing.workers.items()
        }
        # The dataset may hold these too, so a resumed worker must begin with the same states.
        own = own_generators(loader) if self._count else {}
        standing.inherited = standing.inherited or generators.read(own)
        with generators.preserved(own):
            generators.write(own, standing.inherited)
            self.team.start()

    def _begin_sampler(self, loader: DataLoader[Any]) -> None:
        standing, sampling = self.standing, self._sampling
        if sampling is not None:
            sampling.mark = standing.sampler
        seeds_workers = standing.base_seed is None or not self._persistent
        before = generators.read(generators.GLOBALS)
        if sampling is not None and not self._count:
            sampling.begin()
        elif seeds_workers:
            iter(index_sampler(loader))  # torch drops its first iterator, which may have drawn.
        if seeds_workers:
            # This is the very draw that torch makes, as later draws depend on it.
            drawn = torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
            standing.base_seed = int(drawn)
        self._note_draws_since(before)
        standing.seed = standing.base_seed if standing.seed is None else standing.seed

    def _note_draws_since(self, before: generators.Draws) -> None:
        self.drew_from.update(generators.changed(before, generators.read(generators.GLOBALS)))

    def _replay_sampler(self, loader: DataLoader[Any]) -> None:
        standing, sampling = self.standing, self._sampling
        if sampling is None or standing.sampler is None:
            return
        replayed = _replay(loader, standing, sampling)
        has_keys = standing.sampler.snapshot.in_pass
        standing.sampler = sampling.mark
        if not has_keys:
            pending = standing.pending
            standing.pending = {n: (pending[n][0], keys) for n, keys in replayed.items()}

    def prefetch(self, skip: int = 0) -> None:
        """Make the first requests, leaving out `skip` batches."""
        standing, sampling = self.standing, self._sampling
        standing.in_pass = True
        for number, (worker_id, keys) in list(standing.pending.items()):
            indices = own_keys(keys, self._batched)[1] if sampling else None
            self._send(number, worker_id, keys, indices)
        if sampling is None:
            self._to_skip = skip
            for turn in range(0 if self._is_resumed else self._window or 1):
                self._request(turn % max(self._count, 1))
            return
        before = generators.read(generators.GLOBALS)
        if self._count and not self._is_resumed:
            sampling.begin()
        while standing.delivered < skip and sampling.read() is not END:
            standing.drawn = standing.delivered = standing.drawn + 1
        standing.sampler = sampling.mark
        last = next(reversed(standing.pending.values()), (-1,))[0]
        for turn in range(self._window - len(standing.pending)):
            self._request((last + 1 + turn) % self._count)
        self._note_draws_since(before)

    def open_dataset(self) -> None:
        """Open the dataset now, if there are no workers.

        With no workers, torch calls an iterable dataset's `__iter__` within its own.

        A map-style one is put back here, as a resumed pass may have nothing left to fetch. It is
        also marked, or Ctrl-C in the first batch would take it back to the previous epoch.
        """
        is_iterable = self._sampling is None
        if not self._count and not (is_iterable and self._is_resumed):
            self.team.send(Request(self.standing.epoch, 0, None, begins=is_iterable, fetches=False))
            self._note_mark(0, self.team.receive())

    # Requests

    def _request(self, worker_id: int) -> None:
        standing, sampling = self.standing, self._sampling
        if sampling is None:
            self._send(self._next_number.get(worker_id, worker_id), worker_id, None, None)
            return
        try:
            batch = sampling.read()
        finally:
            standing.sampler = sampling.mark
        if batch is not END:
            standing.drawn += 1
            self._send(standing.drawn - 1, worker_id, *batch)

    def _send(self, number: int, worker_id: int, keys: Any, indices: list[int] | None) -> None:
        self._next_number[worker_id] = number + max(self._count, 1)
        request = Request(self.standing.epoch, number, keys, indices, worker_id)
        request.begins = number < self._count
        self.team.send(request)
        self.standing.pending[number] = (worker_id, keys)

    # Replies

    def _receive(self) -> Reply:
        """Return the next reply, and keep it until it is settled, so that no error loses it."""
        if self._reply is None:
            self._waits_after = self.team.replies_taken if self._count else None
            self._reply = self.team.receive()
            self._waits_after = None
        return self._reply

    def before_step(self) -> PassState:
        """Copy the position, so that an interrupted step can be undone."""
        before = self.standing.copy()
        if self._drawn_in_steps:
            before.draws = generators.read(self._drawn_in_steps)
        return before

    def after_step(self, before: PassState) -> None:
        """Narrow down the generators that `before_step` reads.

        Reading generators is slow, so only those that the second step drew from are followed.
        """
        self._steps += 1
        if self._steps == 2:  # The first step would mislead, as the sampler draws in it too.
            drawn = generators.changed(before.draws, generators.read(self._drawn_in_steps))
            self._drawn_in_steps = {name: self._drawn_in_steps[name] for name in drawn}

    def note_interruption(self, before: PassState) -> None:
        """Undo the step that Ctrl-C has ended, unless that was only waiting for a worker."""
        if self._waits_after != self.team.replies_taken:
            self.standing, self.is_broken, self.ended = before, True, False
            generators.write(self._drawn_in_steps, before.draws)

    def _note_mark(self, worker_id: int, reply: Reply) -> None:
        if reply.mark is not None:
            self.standing.workers[worker_id] = reply.mark
        elif self._sampling is not None:  # The dataset has nothing to restore any more.
            self.standing.workers.pop(worker_id, None)

    def _settle(self, reply: Reply) -> None:
        self._note_mark(self.standing.pending[reply.number][0], reply)
        del self.standing.pending[reply.number]
        self._reply = None

    def next(self) -> Any:
        """Return the next batch, or `END`."""
        standing, draws_late = self.standing, self._sampling is not None and not self._count
        while not self.ended:
            if draws_late and not standing.pending:
                self._request(0)
            if not standing.pending:
                break
            reply = self._receive()
            worker_id = standing.pending[reply.number][0]
            if not reply.ended and not draws_late:
                self._request(worker_id)
            self._settle(reply)
            if reply.ended or (reply.number in (standing.omitted or ()) and not reply.failure):
                continue
            standing.delivered += 1
            if standing.delivered <= self._to_skip:
                continue
            if reply.failure is None:
                return reply.batch
            try:
                raise self._error_in(reply, worker_id)
            finally:
                del reply  # The traceback would refer to itself, and keep the workers alive.
        self._end()
        return END

    def _error_in(self, reply: Reply, worker_id: int) -> BaseException:
        failure = reply.failure
        assert failure is not None
        who = f"worker {worker_id} of {self.team.name!r}" if self._count else repr(self.team.name)
        where = f"{failure.where}, epoch {self.standing.epoch}, in {who}"
        add_note(failure.error, f"dataworkers: raised in {where}")
        return failure.error.with_traceback(failure.traceback)

    def _end(self) -> None:
        if self.ended:
            return
        self.ended = True
        if self._sampling is not None:
            self._sampling.finish()
            self.standing.sampler = self._sampling.mark
        if not self._persistent:
            self.team.stop()

    def abandon(self) -> None:
        """End the pass early.

        Persistent workers first finish what they were asked for, as their next draws depend on it.
        """
        while self.standing.pending:
            self._settle(self._receive())
        self.ended = True
