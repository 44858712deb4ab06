"""The CUDA path on a real GPU. tests/frameworks/test_mock_cuda.py checks its calls without one."""

import os

import numpy as np
import pytest
from support import Items, optional, run_script

import dataworkers as dw

torch = optional("torch")
DataLoader = optional("dataworkers.torch").DataLoader
DEVICE = "cuda"


def plane(index):
    return np.full(2**18, index, np.float32)


def queue_work(count):
    """Give the current stream kernels that take far longer to run than to launch."""
    matrix = torch.eye(4096, device=DEVICE)
    for _ in range(count):
        matrix @ matrix


def test_batches_arrive_while_a_training_step_is_running():
    """The GPU's own order of events decides: a copy on the model's stream would end the step."""
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(8))).to(DEVICE)
    inputs, step_end = torch.ones(8192, 4096, device=DEVICE), torch.cuda.Event()
    loader = dw.Loader(Items(40, plane), 2, device=DEVICE, backend="thread", buffer_batches=2)
    for repeats in (1, 40):  # The first round allocates, which may wait for the whole device.
        for _ in range(repeats):
            model(inputs).square().mean().backward()
        step_end.record()
        batches = []
        for batch in loader:
            batches.append(batch)
            if len(batches) == 10:
                was_running = not step_end.query()
    assert was_running
    assert torch.cat(batches)[:, -1].tolist() == list(range(40))


class Graph:
    def __init__(self, nodes):
        self.nodes = nodes

    def to(self, device):
        return Graph(self.nodes.to(device))


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (torch.as_tensor, torch.as_tensor),
        (torch.Tensor.to_sparse, torch.Tensor.to_dense),
        (Graph, lambda graph: graph.nodes),
        (lambda tensor: tensor.to(DEVICE) + 0, torch.as_tensor),
    ],
    ids=["dense", "sparse", "moves itself", "made on the GPU"],
)
def test_batches_keep_their_values_while_a_consumer_on_a_side_stream_lags(wrap, unwrap):
    def transform(batch):
        return wrap(torch.from_numpy(batch))

    loader = dw.Loader(Items(200, plane), 4, transform=transform, device=DEVICE, backend="thread")
    means = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in loader:
            queue_work(2)
            means.append(unwrap(batch).double().mean(1))
        assert torch.cat(means).tolist() == list(range(200))


def views(_):
    return {
        "expanded": torch.arange(8).expand(4, 8),
        "slice": torch.arange(4000).view(4, 1000)[:, :3],
        "bfloat16": torch.arange(8).bfloat16()[::2],
        "empty": torch.empty(0, 3),
    }


def test_expanded_tensors_and_slices_reach_the_device():
    batch = dw.Loader([0], 1, collate=views, device=DEVICE, backend="thread").get()
    for name, view in views(0).items():
        assert batch[name].device.type == DEVICE and torch.equal(batch[name].cpu(), view), name


@pytest.mark.parametrize("workers", [0, 2])
def test_the_drop_in_pins_only_the_elements_of_a_view(workers):
    (batch,) = DataLoader([0], collate_fn=views, num_workers=workers, pin_memory=True)
    for name, view in views(0).items():
        assert torch.equal(batch[name], view), name
        assert batch[name].untyped_storage().nbytes() == view.numel() * view.itemsize, name
        assert batch[name].is_pinned() or not view.numel(), name


def with_process(index):
    return index, os.getpid()


@pytest.mark.parametrize("kind", ["auto", "fork", "drop-in"])
def test_workers_are_forked_after_cuda_has_started(kind):
    queue_work(1)
    source = Items(40, with_process)
    if kind == "drop-in":
        loader = DataLoader(source, 4, num_workers=2, pin_memory=True)
    else:
        loader = dw.Loader(source, 4, workers=2, backend=kind, device=DEVICE)
    for _ in range(2):
        indices, processes = (torch.cat(field).tolist() for field in zip(*loader, strict=True))
        assert indices == list(range(40))
        assert os.getpid() not in processes


def test_code_that_needs_cuda_leaves_the_forks():
    one = torch.ones((), device=DEVICE)
    loader = dw.Loader(range(8), 4, map=lambda index: int(one * index), workers=2, device=DEVICE)
    assert torch.cat(list(loader)).tolist() == list(range(8))


def test_code_that_is_the_first_to_use_cuda_draws_as_in_a_plain_loop():
    done = run_script("""
        import torch
        def draw(_):
            return torch.rand((), device="cuda").item()
        torch.manual_seed(0)
        drawn = np.concatenate(list(dw.Loader(range(16), 4, map=draw))).tolist()
        torch.manual_seed(0)
        print(drawn == list(map(draw, range(16))))
    """)
    assert done.stdout.split() == ["True"], done.stderr


def test_the_device_is_taken_when_the_loop_begins():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    loader = dw.Loader(np.arange(8), 4, device=DEVICE)
    with torch.cuda.device(1):
        assert [batch.device.index for batch in loader] == [1, 1]
