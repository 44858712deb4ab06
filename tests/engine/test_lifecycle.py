"""Any sequence of calls on a loader, against a model that is only an epoch and an offset."""

import threading

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from support import PATIENCE, Items, examples, rows, through_json

import dataworkers as dw

WORKERS, SIZES = st.integers(0, 4), st.integers(1, 7)


class Lifecycle(RuleBasedStateMachine):
    @initialize(
        kind=st.sampled_from(["arrays", "indexed", "chunks", "stream"]),
        length=st.integers(0, 30),
        shuffle=st.booleans(),
        options=st.fixed_dictionaries(
            {"buffer_batches": st.sampled_from([None, 1, 3]), "prefetch_next_epoch": st.booleans()}
        ),
        workers=WORKERS,
        size=SIZES,
    )
    def begin(self, kind, length, shuffle, options, workers, size):
        flowing = self.flowing = threading.Event()
        flowing.set()

        def make(index):
            assert flowing.wait(PATIENCE)
            return index

        def chunk(index):
            return np.arange(5 * make(index), min(5 * index + 5, length))

        source = {
            "arrays": np.arange(length),
            "indexed": Items(length, make),
            "chunks": dw.Chunks(chunk, -(-length // 5)),
            "stream": lambda: map(make, range(length)),
        }[kind]
        options = {"backend": "thread", **options}  # they share `flowing` with the test
        shuffle = 4 if shuffle and kind == "stream" else shuffle
        self.build = lambda size, n: dw.Loader(source, size, shuffle=shuffle, workers=n, **options)
        self.size, self.workers, self.loader = size, workers, self.build(size, workers)
        self.stopped, self.saved = False, []
        self.go_to(0, 0)

    def go_to(self, epoch, offset):
        reference = self.build(100, 0)
        reference.epoch = epoch
        self.epoch, self.offset, self.order = epoch, offset, rows(reference)
        self.looped = self.ended = False

    def take(self, batch):
        """None is the epoch's end."""
        expected = self.order[self.offset : self.offset + self.size]
        assert (batch if batch is None else batch.tolist()) == (expected or None)
        self.offset += len(expected)
        self.ended = not expected

    @rule()
    def start(self):
        self.loader.start()
        self.stopped = False

    @rule()
    def stop(self):
        assert self.loader.stop()
        self.stopped = True

    @rule()
    def read(self, timeout=PATIENCE):
        if self.stopped:
            with pytest.raises(dw.Stopped):
                self.loader.get()
            return
        try:
            self.take(self.loader.get(timeout))
        except dw.EndOfData:
            self.take(None)

    @precondition(lambda self: self.workers and not self.stopped)
    @rule()
    def read_until_a_timeout(self):
        self.flowing.clear()
        try:
            while not self.ended:
                self.read(0.001)
        except dw.FetchTimeout:
            pass
        finally:
            self.flowing.set()

    @rule(steps=st.integers(1, 12))
    def loop_and_perhaps_break(self, steps):
        if self.looped or self.ended:
            self.go_to(self.epoch + 1, 0)
        self.looped, self.stopped = True, False
        batches = iter(self.loader)
        for _ in range(steps):
            self.take(next(batches, None))

    @rule(size=SIZES)
    def resize(self, size):
        self.loader.batch_size = self.size = size

    @rule()
    def save(self):
        place = (self.epoch + 1, 0) if self.ended else (self.epoch, self.offset)
        self.saved.append((through_json(self.loader.state_dict()), place))

    @precondition(lambda self: self.saved)
    @rule(back=st.integers(0, 3))
    def load(self, back):
        state, place = self.saved[-1 - back % len(self.saved)]
        self.loader.load_state_dict(state)
        self.go_to(*place)

    @rule(workers=WORKERS)
    def drop_and_resume(self, workers):
        self.save()
        self.workers, self.loader, self.stopped = workers, self.build(self.size, workers), False
        self.load(0)

    @invariant()
    def the_next_epoch_is_known(self):
        assert self.loader.epoch == self.epoch + (self.looped or self.ended)

    def teardown(self):
        if hasattr(self, "loader"):
            assert self.loader.stop()


TestLifecycle = Lifecycle.TestCase
TestLifecycle.settings = settings(max_examples=examples(120), stateful_step_count=30)
