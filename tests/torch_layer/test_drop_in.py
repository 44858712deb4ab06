"""The drop-in's errors, states and lifetime. test_same_bytes.py compares it with torch's loader."""

import collections
import contextlib
import copy
import gc
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import warnings
import weakref

import numpy as np
import pytest
from support import ROOT, FileGate, is_running, optional, run_script, until

torch = optional("torch")

from torch.utils import data  # noqa: E402
from torch_layer import subjects  # noqa: E402
from torch_layer.subjects import plain, seed_all  # noqa: E402

import dataworkers as dw  # noqa: E402
import dataworkers.torch  # noqa: E402
from dataworkers.torch.data import DataLoader, StatefulDataLoader  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will")
Point = collections.namedtuple("Point", "x y")


class Tagged(torch.Tensor):
    pass


class Calls:
    def __init__(self, function, length=12):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def flat(batches):
    return [row for batch in batches for row in batch.tolist()]


def assert_as_torch(dataset, *arguments, epochs=2, **options):
    def run(kind):
        seed_all(0)
        loader = kind(dataset, *arguments, **options)
        return [[plain(batch) for batch in loader] for _ in range(epochs)]

    assert run(DataLoader) == run(data.DataLoader)


def after(loader, count):
    batches = iter(loader)
    for _ in range(count):
        next(batches)
    return json.loads(json.dumps(loader.state_dict())), batches


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "sample",
    [
        lambda n: torch.rand(64, 64, 3).permute(2, 0, 1),
        lambda n: np.random.rand(64, 64, 3).transpose(2, 0, 1),
        lambda n: torch.rand(3).bfloat16(),
        lambda n: torch.rand(99, 99).as_subclass(Tagged),
        lambda n: torch.ones(2, dtype=torch.float64 if n % 2 else torch.float32),
        lambda n: Point([torch.rand(2), np.float32(n)], {"name": str(n), "flag": n > 3}),
        lambda n: (np.array(n), 0.5, torch.zeros(0)),
    ],
)
def test_types_and_layouts_are_torchs(sample, workers):
    assert_as_torch(Calls(sample), 4, num_workers=workers, epochs=1)
    own = {"collate_fn": subjects.noisy_collate}
    assert_as_torch(Calls(sample), 4, num_workers=workers, epochs=1, **own)
    assert_as_torch(Calls(sample), None, num_workers=workers, epochs=1)


@pytest.mark.timeout(120)
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_start_as_they_are_told_to(method):
    options = {"multiprocessing_context": method, "worker_init_fn": subjects.seed_worker}
    assert_as_torch(subjects.Noisy(4, own=True), 2, num_workers=1, epochs=1, **options)


def test_workers_share_what_multiprocessing_shares():
    counter, queue = multiprocessing.Value("i", 0), multiprocessing.Queue()

    def fetch(index):
        queue.put(index)
        with counter.get_lock():
            counter.value += 1
        return index

    assert flat(DataLoader(Calls(fetch), 3, num_workers=2)) == list(range(12))
    assert counter.value == 12
    assert sorted(queue.get(timeout=10) for _ in range(12)) == list(range(12))


def test_worker_init_fn_sets_up_only_the_worker():
    class Dataset(Calls):
        def set_up(self, worker_id):
            self.function = lambda _: [worker_id, torch.get_num_threads()]
            torch.set_num_threads(3)

    dataset, threads = Dataset(None, 2), torch.get_num_threads()
    loader = DataLoader(dataset, None, num_workers=2, worker_init_fn=dataset.set_up)
    assert list(loader) == [[0, 3], [1, 3]]
    assert (dataset.function, torch.get_num_threads()) == (None, threads)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stock_loader_within_the_dataset_splits_its_own(workers):
    class Outer(data.IterableDataset):
        def __iter__(self):
            return iter(
                data.DataLoader(subjects.NoisyStream(9, drawing=False), None, num_workers=2)
            )

    assert sorted(DataLoader(Outer(), None, num_workers=workers)) == list(range(9))


def test_a_read_only_array_arrives_writable_as_from_torch():
    (batch,) = DataLoader([0], num_workers=1, collate_fn=lambda _: np.frombuffer(bytes(8)))
    assert batch.flags.writeable


def test_an_iterator_that_a_worker_inherits_goes_on_there():
    inner = iter(DataLoader(range(9), None))
    next(inner)
    assert list(DataLoader(Calls(lambda _: next(inner), 3), None, num_workers=1)) == [1, 2, 3]


def test_a_program_that_a_worker_started_ends_with_it():
    command = [sys.executable, "-c", "import signal; signal.pause()"]
    (program,) = DataLoader(Calls(lambda _: subprocess.Popen(command).pid, 1), None, num_workers=1)
    until(lambda: not is_running(program))


def test_nothing_in_torch_is_patched():
    done = run_script("""
        from torch.utils.data import get_worker_info
        from torch.utils.data._utils.collate import default_collate_fn_map
        code, rules = get_worker_info.__code__, dict(default_collate_fn_map)
        from dataworkers.torch.data import DataLoader
        list(DataLoader([1], num_workers=1))
        print(get_worker_info.__code__ is code, default_collate_fn_map == rules)
    """)
    assert done.stdout.split() == ["True", "True"], done.stderr


@pytest.mark.parametrize("options", [{"backend": "thread"}, {"in_order": False}])
def test_threads_and_any_order_give_every_row_once_also_across_a_resume(options):
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(range(data.get_worker_info().id, 20, 3))

    for dataset in (range(20), Stream()):
        first, second = (DataLoader(dataset, 2, num_workers=3, **options) for _ in range(2))
        batches = iter(first)
        head = flat(next(batches) for _ in range(4))
        second.load_state_dict(first.state_dict())
        assert sorted(head + flat(second)) == list(range(20))


# Errors


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_names_its_item_and_the_loop_goes_on(workers):
    loader = DataLoader(Calls(lambda n: 1 // (n - 3), 6), 2, num_workers=workers)
    batches = iter(loader)
    next(batches)
    with pytest.raises(ZeroDivisionError, match="fetch of item 3, epoch 0"):
        next(batches)
    assert flat(batches) == [1, 0]
    assert (loader.stats().rows, loader.stats().batches) == (4, 2)


def test_a_stray_stop_iteration_is_no_short_epoch():
    with pytest.raises(dw.WorkerError, match="StopIteration"):
        list(DataLoader(Calls(lambda n: next(iter(()))), 2, num_workers=1))


def test_a_timeout_is_a_runtime_error_and_loses_nothing(tmp_path):
    gate = FileGate(tmp_path)
    loader = DataLoader(Calls(lambda n: gate.hold() or n, 4), 2, num_workers=1, timeout=0.2)
    batches = iter(loader)
    gate.wait_for()
    with pytest.raises(RuntimeError, match="fetch of item 0") as caught:
        next(batches)
    assert isinstance(caught.value, dw.FetchTimeout)
    gate.open()
    got = []
    while len(got) < 4:
        try:
            got += next(batches).tolist()
        except dw.FetchTimeout:
            continue
    assert got == [0, 1, 2, 3]
    gate.close()


def test_a_killed_worker_is_named_with_its_item_and_the_next_loop_has_new_ones():
    def fetch(index):
        return os.kill(os.getpid(), signal.SIGKILL) if index == fatal else index

    fatal, loader = 5, DataLoader(Calls(fetch), 2, num_workers=2, persistent_workers=True)
    batches = iter(loader)
    for _ in range(2):
        with pytest.raises(dw.WorkerError, match=r"SIGKILL.* fetch of item 5"):
            list(batches)
    fatal = None
    assert flat(loader) == list(range(12))


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_end_when_they_are_dropped(no_gc, persistent):
    dataset = Calls(lambda n: os.getpid() if n != 3 else 1 // 0, 100)
    loader = DataLoader(dataset, None, num_workers=3, persistent_workers=persistent)
    batches = iter(loader)
    workers = [next(batches) for _ in range(3)]
    try:
        next(batches)
    except ZeroDivisionError:
        assert all(map(is_running, workers))
    del batches
    if persistent:
        assert next(iter(loader)) == workers[0]
        del loader
    until(lambda: not any(map(is_running, workers)))


def test_a_loader_whose_worker_died_is_freed():
    def fail():
        loader = DataLoader(Calls(lambda _: os._exit(1)), 2, num_workers=1)
        with contextlib.suppress(dw.WorkerError):
            next(iter(loader))
            pytest.fail("the worker did not die")
        return weakref.ref(loader)

    def is_freed():
        gc.collect()
        return loader() is None

    loader = fail()
    until(is_freed)


def test_arguments_that_cannot_be_honoured_raise_or_warn():
    with pytest.raises(ValueError, match="multiprocessing_context says"):
        DataLoader([1], backend="ray")
    with pytest.raises(ValueError, match="prefetch_factor"):
        DataLoader([1], num_workers=1, prefetch_factor=0)
    with pytest.raises(ValueError, match="snapshot_every_n_steps"):
        StatefulDataLoader([1], snapshot_every_n_steps=-1)
    with pytest.warns(UserWarning, match="timeout has no effect"):
        DataLoader([1], timeout=1)
    with pytest.warns(UserWarning, match="pin_memory_device has no effect"):
        DataLoader([1], pin_memory_device="cuda")
    with pytest.warns(UserWarning, match="multiprocessing_context has no effect"):
        DataLoader([1], num_workers=1, multiprocessing_context="spawn", backend="thread")


@pytest.mark.skipif(torch.accelerator.is_available(), reason="it is honoured here")
def test_pinning_warns_if_there_is_no_accelerator():
    with pytest.warns(UserWarning, match="pin_memory has no effect"):
        iter(DataLoader([1], pin_memory=True))


def test_it_has_a_shorter_name():
    assert dataworkers.torch.DataLoader is DataLoader


# States


def shuffled(workers=2, length=24, **options):
    return DataLoader(range(length), 2, shuffle=True, num_workers=workers, **options)


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_another_number_of_workers_gives_the_right_samples_after_a_warning(workers):
    state, rest = after(shuffled(), 3)
    resumed = shuffled(workers)
    with pytest.warns(UserWarning, match="num_workers=2, not"):
        resumed.load_state_dict(state)
    assert flat(resumed) == flat(rest)


STORED = {
    "map-style": lambda: DataLoader(subjects.Noisy(8, own=True), 2, True, num_workers=1),
    "no workers": lambda: DataLoader(subjects.Noisy(8), 2, sampler=subjects.StatefulSampler(8)),
    "replayed": lambda: DataLoader(subjects.NoisyStream(8, drawing=False), 2, num_workers=2),
}


def rest_of_two_epochs(loader):
    return [repr(plain(batch)) for _ in range(2) for batch in loader]


@pytest.mark.parametrize("kind", STORED)
def test_a_state_of_format_1_still_resumes(kind):
    stored = json.loads((ROOT / "tests/fixtures/drop-in-states-1.json").read_text())[kind]
    loader = STORED[kind]()
    loader.load_state_dict(stored["state"])
    assert rest_of_two_epochs(loader) == stored["next"]


def test_a_state_that_does_not_fit_is_refused_with_its_reason():
    state, _ = after(shuffled(), 3)
    stream, _ = after(DataLoader(subjects.NoisyStream(20), 2, num_workers=2), 3)
    for loader, given, reason in (
        (shuffled(length=25), state, "length=24"),
        (shuffled(), stream, "iterable=True"),
        (shuffled(), {**state, "drawn": 0}, "damaged"),
        (DataLoader(subjects.NoisyStream(20), 2, num_workers=1), stream, "use the same number"),
    ):
        with pytest.raises(dw.StateError, match=reason):
            loader.load_state_dict(given)


def test_a_replay_that_differs_is_refused():
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(np.random.default_rng().permutation(100).tolist())

    for make, culprit in (
        (lambda: DataLoader(Stream(), 4, num_workers=2), "iterable dataset"),
        (lambda: DataLoader(range(100), 4, sampler=Stream(), num_workers=2), "sampler"),
    ):
        state, _ = after(make(), 3)
        resumed = make()
        resumed.load_state_dict(state)
        batches = iter(resumed)
        for _ in range(2):
            with pytest.raises(dw.StateError, match=f"the {culprit} gave other"):
                next(batches)


def test_a_dataset_with_a_state_is_not_replayed(tmp_path):
    class Logged(subjects.StatefulStream):
        def __iter__(self):
            for sample, _ in super().__iter__():
                (tmp_path / str(sample["index"])).touch()
                yield sample["index"]

    first, second = (DataLoader(Logged(40), 2, num_workers=2) for _ in range(2))
    batches = iter(first)
    head, state = flat(next(batches) for _ in range(4)), first.state_dict()
    rest = flat(batches)
    for file in tmp_path.iterdir():
        file.unlink()
    second.load_state_dict(state)
    assert flat(second) == rest
    assert {int(file.name) for file in tmp_path.iterdir()} == set(range(40)) - set(head)


def test_an_unused_iterator_keeps_a_loaded_position_and_a_peek_is_refused():
    state, rest = after(shuffled(), 3)
    loader = shuffled()
    loader.load_state_dict(state)
    iter(loader)
    assert json.loads(json.dumps(loader.state_dict())) == state
    assert flat(copy.deepcopy(loader)) == flat(loader) == flat(rest)
    loader.load_state_dict(state)
    next(iter(loader))
    with pytest.raises(dw.StateError, match="a look at one batch"):
        iter(loader)


@pytest.mark.parametrize("inner", [list, lambda loader: next(iter(loader))])
def test_a_nested_pass_leaves_the_outer_loops_position(inner):
    loader, resumed = shuffled(), shuffled()
    _, outer = after(loader, 3)
    inner(loader)
    with pytest.warns(UserWarning, match="has given 3 batches"):
        resumed.load_state_dict(loader.state_dict())
    assert flat(resumed) == flat(outer)
    with warnings.catch_warnings(action="error"):
        loader.state_dict()


def test_an_iterator_from_before_a_load_warns():
    loader = shuffled()
    state, batches = after(loader, 1)
    loader.load_state_dict(state)
    with pytest.warns(UserWarning, match="before the state was loaded"):
        next(batches)


def test_two_loops_on_persistent_workers_share_a_pass_after_a_warning():
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True)
    with pytest.warns(UserWarning, match="one pass at a time"):
        assert [flat(pair) for pair in zip(loader, loader, strict=True)] == [[0, 1], [2, 3]]


def test_rng_depends_on_neither_the_workers_nor_a_resume():
    def make(workers):
        torch.manual_seed(0)
        return DataLoader(Calls(lambda _: dw.rng().random()), 2, num_workers=workers)

    whole = make(0)
    epochs = [flat(whole), flat(whole)]
    assert len({*epochs[0], *epochs[1]}) == 24
    state, _ = after(make(2), 2)
    resumed = make(2)
    resumed.load_state_dict(state)
    assert [flat(resumed), flat(resumed)] == [epochs[0][4:], epochs[1]]
