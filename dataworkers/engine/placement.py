"""Where `backend="auto"` runs the user's code, and when its work ahead is no longer right.

It only decides. The controller acts on that, by a resume from the delivered position.
"""

from __future__ import annotations

import contextlib
import io
import logging
import math
import os
import stat
import sys
import threading
import weakref
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from types import BuiltinFunctionType, MethodType
from typing import Any

from dataworkers.assembly import nest
from dataworkers.core.functions import is_async
from dataworkers.core.libraries import is_users_module
from dataworkers.core.results import Failure
from dataworkers.core.unfit import (
    IN_CONTEXT,
    ON_COPIES,
    ON_THREADS,
    Doubts,
    WorkerChanged,
    WorkerUnfit,
)
from dataworkers.engine.epochs import EpochRun
from dataworkers.environment.seeding import Salts
from dataworkers.hazards.changes import ChangeWatch
from dataworkers.hazards.reach import Reach
from dataworkers.options import Backend
from dataworkers.sources.pipeline import Pipeline

log = logging.getLogger("dataworkers")

PROCESSES: Backend | None = {"linux": "fork", "darwin": "process"}.get(sys.platform)  # type: ignore[assignment]
# Workers are given up if their work is dropped so many times running, each within so many looks.
_MOST_SETBACKS, _FEW_LOOKS = 3, 8
_MOST_PROCESSES = 256  # A count that was meant for threads could exhaust the machine.
_MOST_WARM_UPS = 3  # batches that the loop's thread makes, in case code only fills in on first use


class Placement:
    """Chooses between workers and the loop's own thread. The controller's lock guards it."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.doubts = pipeline.code.doubts = Doubts(pipeline.options.automatic)
        self.advice = ""  # why the code runs in the loop's thread, and how to leave that
        self.trial: Failure | None = None  # a worker's, which the loop's thread is trying again
        self.has_moved = False  # to or from the loop's thread, so that its workers must go
        self.watch: ChangeWatch | None = None
        self._pipeline = pipeline
        self._on_workers = pipeline.options
        self._salts_due = pipeline.options.follows_program
        self._setbacks = self._looks = self._warm_ups = 0
        self._tried_at: tuple[weakref.ref[EpochRun], int] | None = None
        pipeline.code.parts = pipeline.parallel_code()
        if pipeline.options.automatic:
            self._choose(pipeline)

    # At the start

    def _choose(self, pipeline: Pipeline) -> None:
        options, code = pipeline.options, pipeline.code
        called = [
            part for name, part in code.parts.items() if name != "source" or not code.stateful
        ]
        ordinary = [part for part in called if _is_users(part) and not is_async(part)]
        has_work = bool(ordinary) or options.worker_context is not None
        stream = pipeline.stream
        may_take_back = has_work and not (options.calls or pipeline.refetches)
        # A worker's thread closes what it was reading when its work is dropped.
        is_read = stream is not None and (may_take_back or _is_users(stream.origin))
        if stream is not None and is_read:
            stream.draw_key = partial(code.seeding.key_of_pass, options.seed, options.world_size)
            pipeline.is_read_by_consumer = True
        if options.calls or code.stateful:
            code.lock = threading.RLock() if ordinary else None
            return
        pipeline.options = replace(
            options, backend=PROCESSES or "process" if has_work else "thread"
        )
        if has_work and options.workers > _MOST_PROCESSES:
            raise ValueError(f"workers are processes, so at most {_MOST_PROCESSES}; {ON_THREADS}")
        is_plain_stream = (
            not pipeline.refetches and options.batching is None and not options.expands
        )
        code.by_batch = (pipeline.shares_steps or is_plain_stream) and not options.max_skips
        if options.workers and has_work and PROCESSES is None:
            self.settle("this system has no worker processes", ON_THREADS, logging.INFO)
        elif options.workers and is_read and (cause := self._ties_stream_to_loop(has_work)):
            remedy = ON_THREADS if has_work else f"move slow code into map, or {ON_THREADS}"
            self.settle(cause, remedy, logging.INFO)

    def _ties_stream_to_loop(self, has_work: bool) -> str | None:
        """Why the loop's thread, which reads a stream or sampler, should not read ahead."""
        pipeline, options = self._pipeline, self._pipeline.options
        assert pipeline.stream is not None
        role = "stream" if pipeline.stream.role == "source" else pipeline.stream.role
        if not pipeline.refetches:
            if not has_work and not any((options.map, options.collate, options.transform)):
                return f"a {role} keeps its place in your own objects"
            if options.worker_context is not None:
                return f"a {role} may need what worker_context gives"
        for part in Reach({role: pipeline.stream.origin}).parts:
            if part.is_users and type(part.value).__module__ in ("queue", "_queue", "threading"):
                return f"the {role} may wait for your loop, through {part.path}"
        return None

    def take_salts(self) -> None:
        """Note the program's seeding, once and as late as possible, so that it is complete."""
        pipeline, options = self._pipeline, self._pipeline.options
        if self._salts_due:
            is_read = pipeline.stream is not None and pipeline.stream.draw_key is not None
            if is_read or (pipeline.code.seeded and not options.on_threads):
                pipeline.code.survey()
                pipeline.code.seeding.follow_program(options.world_size > 1)
            self._salts_due = False

    def adopt_salts(self, salts: Salts | None) -> None:
        self._pipeline.code.seeding.salts, self._salts_due = salts, False

    def survey(self) -> str | None:
        """Look at the user's objects as work begins, and say what keeps them from a process."""
        pipeline, options = self._pipeline, self._pipeline.options
        self._looks = 0 if options.workers else self._looks
        reach = pipeline.code.survey()
        for value in reach.values:
            if hasattr(type(value), "__dataworkers_key__"):  # A cache checks its pipeline.
                value.__dataworkers_key__()
        if not (
            options.automatic and options.workers and (pipeline.refetches or not options.on_threads)
        ):
            return None
        if options.on_threads and self.watch is not None:
            return None  # Threads have the objects themselves, and these are as they were.
        self.watch = ChangeWatch(reach, in_worker=False)
        return None if options.on_threads else _shared_place(reach)

    # As the loader runs

    def change(self, thorough: bool) -> str | None:
        """The path to something that the loop has changed since the workers began."""
        if self.watch is None:
            return None
        self._looks += 1
        return self.watch.change(thorough)

    @property
    def next_look(self) -> float:
        """When to look for changes in the middle of a loop. Threads see those by themselves."""
        watch = self.watch
        return math.inf if watch is None or self._pipeline.options.on_threads else watch.next_look

    def after_change(self, path: str) -> None:
        if not self._pipeline.options.on_threads and self._is_one_setback_too_many():
            remedy = f"change it less often, or {ON_COPIES}"
            self.settle(f"your loop keeps changing {path}", remedy)

    def after_failure(self, failure: Failure, run: EpochRun) -> None:
        self._warm_ups += type(failure.error) is WorkerChanged
        if type(failure.error) is WorkerUnfit or self._warm_ups > _MOST_WARM_UPS:
            self.settle(*failure.error.args)
        else:
            self.trial, self._tried_at = failure, (weakref.ref(run), run.position.step)
            self._go_inline()

    def confirm(self, failures: Iterable[Failure]) -> None:
        """Note that the loop's thread has had these failures too, so that they are real."""
        if self.trial is not None:
            self.doubts.real_errors.update(type(failure.error) for failure in failures)

    def end_trial(self, run: EpochRun) -> bool:
        """Whether the workers go on, which they may once `run` has got any further."""
        failure = self.trial
        if failure is None or (
            run.under_way and self._tried_at == (weakref.ref(run), run.position.step)
        ):
            return False
        self.trial = self._tried_at = None
        is_explained = type(failure.error) in (WorkerChanged, *self.doubts.real_errors)
        if not is_explained and self._is_one_setback_too_many():
            self.settle(f"{failure.where} fails only in a process: {failure.summary}", IN_CONTEXT)
            return False
        old, options = self._on_workers, self._pipeline.options
        self._pipeline.options = replace(options, workers=old.workers, tuned=old.tuned)
        self.has_moved = True
        return True

    def forgive_setbacks(self) -> None:
        """Forget the setbacks, as a change between epochs drops only a head start."""
        self._setbacks = 0

    def _is_one_setback_too_many(self) -> bool:
        self._setbacks = self._setbacks + 1 if self._looks <= _FEW_LOOKS else 1
        return self._setbacks >= _MOST_SETBACKS

    def settle(self, cause: str, remedy: str, level: int = logging.WARNING) -> None:
        """Go on in the loop's thread for good."""
        self._go_inline()
        self.advice = (
            f"Your code runs in the loop's thread, as {cause}. For parallel work, {remedy}."
        )
        log.log(level, "%s: %s", self._pipeline.options.name, self.advice)

    def _go_inline(self) -> None:
        pipeline = self._pipeline
        if pipeline.options.workers:
            self._on_workers = pipeline.options
        pipeline.options = replace(pipeline.options, workers=0, tuned=False)
        pipeline.code.settings = self.watch = None
        self.has_moved = True


def _is_users(code: Any) -> bool:
    """Whether a source or function is, or calls, anything but ours and Python's built-ins."""
    if code is None or type(code) in (list, tuple, range) or nest.is_array(code):
        return False
    if type(code) is partial:
        return _is_users(code.func)
    if type(code) is MethodType:
        return _is_users(code.__self__)
    if type(code) in (type, BuiltinFunctionType) and code.__module__ == "builtins":
        return False
    if str(getattr(code, "__module__", None)).partition(".")[0] != "dataworkers":
        return True
    wrapped = getattr(code, "__dataworkers_wrapped__", None)
    return any(map(_is_users, [wrapped, *getattr(code, "__dataworkers_calls__", ())]))


def _shared_place(reach: Reach) -> str | None:
    """Describe any iterator, pipe or library's open file, whose state a watch cannot see."""
    for path, value, is_users, *_ in reach.parts:
        kind = type(value)
        if issubclass(kind, io.IOBase):
            with contextlib.suppress(OSError, ValueError):  # It may be closed.
                is_pipe = kind.__module__ == "_io" and stat.S_ISFIFO(
                    os.fstat(value.fileno()).st_mode
                )
                if (is_users or is_pipe) and value.readable() and not value.seekable():
                    return f"{path} is a pipe or a connection, which workers cannot share"
        elif is_users and hasattr(kind, "__next__") and not is_users_module(kind.__module__):
            return f"{path} is an iterator, of which each worker would get a copy"
        elif is_users and hasattr(kind, "flush") and not nest.is_array(value):
            with contextlib.suppress(Exception):  # It may be closed, or state no mode.
                if "+" in getattr(value, "file", value).mode:
                    return f"{path} is in a file that is open for writing"
    return None
