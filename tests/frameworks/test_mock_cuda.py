"""The calls that the CUDA path makes, against a mock. tests/gpu has those that need a real GPU."""

import contextlib
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from support import Items, optional, run_script

import dataworkers as dw
from dataworkers import device

torch = optional("torch")


class MockStream:
    def __init__(self, device):
        self.device, self.unfinished = device, []

    def record_event(self, event):
        before = list(self.unfinished)
        return SimpleNamespace(synchronize=lambda: [vars(t).update(done=True) for t in before])


class OnGpu(torch.Tensor):
    """A copy, with where and how it was made, and whether anything has waited for it."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True
    device = property(lambda self: self.stream.device)

    def record_stream(self, stream):
        self.used_on.append(stream)


class MockCuda(threading.local):
    """As in CUDA, each thread has its own current device and stream."""

    index, chosen = 0, None

    def current_stream(self, device):
        return self.chosen if self.chosen and self.chosen.device == device else MockStream(device)

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.chosen = self.chosen, stream
        yield stream
        self.chosen = before


@pytest.fixture
def cuda(monkeypatch):
    mock, empty_like, to = MockCuda(), torch.empty_like, torch.Tensor.to

    def pinned_like(tensor, pin_memory):
        made = empty_like(tensor)
        made.pinned = pin_memory
        return made

    def move(tensor, target, non_blocking=False):
        if not isinstance(target, torch.device) or target == tensor.device:
            return to(tensor, target) if type(tensor) is not OnGpu else tensor
        copy = tensor.to_dense().clone().as_subclass(OnGpu)
        copy.source, copy.stream, copy.used_on = tensor, mock.current_stream(target), []
        copy.thread, copy.done = threading.current_thread(), not non_blocking
        copy.stream.unfinished.append(copy)
        return copy

    for name, value in {
        "device_count": lambda: 4,
        "current_device": lambda: mock.index,
        "current_stream": mock.current_stream,
        "device": contextlib.nullcontext,
        "stream": mock.stream,
        "Stream": MockStream,
        "Event": lambda blocking: None,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch, "empty_like", pinned_like)
    monkeypatch.setattr(torch.Tensor, "to", move)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: mock.index)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda n: setattr(mock, "index", n))
    yield mock
    device._copying_stream.cache_clear()


def loader_of(batch, name="cuda"):
    return dw.Loader([0], 1, collate=lambda _: batch, device=name, backend="thread", workers=1)


VIEWS = {
    "expanded": lambda: torch.arange(8).expand(4, 8),
    "slice": lambda: torch.arange(4000).view(4, 1000)[:, :3],
    "scalar": lambda: torch.tensor(2.5),
    "bool": lambda: torch.tensor([True, False]).expand(3, 2),
    "bfloat16": lambda: torch.arange(8).bfloat16()[::2],
    "complex128": lambda: torch.tensor([1j, 2], dtype=torch.complex128).expand(3, 2),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_is_copied_into_a_dense_pinned_buffer(cuda, name):
    view = VIEWS[name]()
    drop_in = optional("dataworkers.torch").DataLoader([view], None, pin_memory=True)
    for pinned in (loader_of(view).get().source, *drop_in):
        assert pinned.pinned
        assert pinned.untyped_storage().nbytes() == view.numel() * view.itemsize
        assert (pinned.dtype, pinned.tolist()) == (view.dtype, view.tolist())


def test_channels_last_is_kept(cuda):
    images = torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert loader_of(images).get().source.stride() == images.stride()


def test_a_worker_copies_and_waits_and_the_consumers_stream_is_recorded(cuda):
    with cuda.stream(MockStream(torch.device("cuda", 0))) as side:
        batches = list(dw.Loader(Items(8), 2, device="cuda"))
    assert torch.cat(batches).tolist() == list(range(8))
    for batch in batches:
        assert batch.done and batch.used_on == [side]
        assert batch.stream is not side and batch.thread is not threading.current_thread()


def test_loaders_share_one_copying_stream_for_each_device(cuda):
    streams = [loader_of(np.ones(1), f"cuda:{index}").get().stream for index in (1, 1, 2)]
    assert streams[0] is streams[1] is not streams[2]


def test_the_device_is_taken_when_the_loop_begins(cuda):
    current, stated = (dw.Loader(np.arange(4), 2, device=name) for name in ("cuda", "cuda:1"))
    for cuda.index in (3, 2):
        assert [(b.device.index, b.source.is_cuda) for b in current] == [(cuda.index, False)] * 2
        assert [batch.device.index for batch in stated] == [1, 1]


def test_a_batch_that_was_read_ahead_follows_a_change_of_device(cuda):
    loader = dw.Loader(np.arange(40), 2, device="cuda")
    assert loader.get().device.index == 0
    cuda.index = 1
    batches = list(loader)
    assert {batch.device.index for batch in batches} == {1}
    assert all(b.source.done and b.source.used_on for b in batches if b.source.is_cuda)


def test_what_has_hidden_parts_is_moved_on_the_consumers_stream(cuda):
    class Graph:
        def to(self, device):
            return SimpleNamespace(edges=torch.ones(2).to(device))

    with cuda.stream(MockStream(torch.device("cuda", 0))) as side:
        graph, sparse = loader_of((Graph(), torch.eye(2).to_sparse())).get()
    assert graph.edges.stream is sparse.stream is side


@pytest.mark.parametrize("workers", [0, 1])
def test_the_drop_in_pins_for_the_current_device_and_within_a_batchs_own_method(cuda, workers):
    class Batch:
        def __init__(self, samples):
            self.values = torch.tensor(samples)

        def pin_memory(self):
            return self.values.pin_memory(), cuda.index

    cuda.index = 3
    options = {"collate_fn": Batch, "num_workers": workers, "backend": "thread"}
    ((values, index),) = optional("dataworkers.torch").DataLoader([7], pin_memory=True, **options)
    assert (values.pinned, values.tolist(), index) == (True, [7], 3)


def test_code_that_starts_cuda_draws_as_in_a_plain_loop(cuda, monkeypatch):
    """Each fork that started CUDA for itself would begin from the program's one seed."""
    monkeypatch.setattr(torch.cuda, "default_generators", ())
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(torch.cuda.default_generators))
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)

    def draw(_):
        if not torch.cuda.is_initialized():
            torch.cuda.default_generators = (torch.Generator().manual_seed(0),)
        return torch.rand((), generator=torch.cuda.default_generators[0]).item()

    loader = dw.Loader(range(16), 4, map=draw)
    drawn = np.concatenate([*loader, *loader]).tolist()
    torch.cuda.default_generators = ()
    assert drawn == list(map(draw, range(32)))
    assert "CUDA" in loader.stats().advice


@pytest.mark.slow
def test_pinning_starts_no_team_of_threads():
    done = run_script("""
        import torch
        from dataworkers.torch import DataLoader
        torch.set_num_threads(8)
        empty_like = torch.empty_like
        torch.empty_like = lambda tensor, pin_memory: empty_like(tensor)
        torch.accelerator.is_available = lambda: True
        torch.accelerator.current_accelerator = lambda: torch.device("cuda")
        torch.accelerator.current_device_index = lambda: 0
        torch.accelerator.set_device_index = lambda index: None
        for pins in (False, True):
            data = [np.ones(2**18, np.float32)] * 8
            loader = DataLoader(data, num_workers=2, persistent_workers=True, pin_memory=pins)
            before = set(os.listdir("/proc/self/task"))
            list(loader)
            print(len(set(os.listdir("/proc/self/task")) - before))
    """)
    assert done.stdout.split() == ["2", "2"], done.stderr
