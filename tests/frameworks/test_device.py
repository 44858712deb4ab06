import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import (
    ENVIRONMENT,
    KINDS,
    installed,
    loopback_only,
    optional,
    run_script,
    source_of,
)

import dataworkers as dw
from dataworkers.device import ToTorch


@pytest.mark.parametrize("kind", KINDS)
def test_every_source_delivers_tensors(kind):
    torch = optional("torch")
    batches = list(dw.Loader(source_of(kind, 10), 4, device="cpu", workers=1))
    assert torch.cat(batches).tolist() == list(range(10))


@pytest.mark.parametrize("kind", ["indexed", "chunks", "stream"])
@pytest.mark.parametrize("library", ["torch", "jax"])
def test_on_the_cpu_nothing_is_copied_or_reused_too_soon(library, kind):
    module, addresses = optional(library), {}

    def note(batch):
        addresses[int(batch[0, 0])] = batch.ctypes.data
        return batch

    device = "cpu" if library == "torch" else module.devices("cpu")[0]
    source = source_of(kind, 60, lambda index: np.full(2**15, index, np.float32))
    batches = list(dw.Loader(source, 2, transform=note, device=device))
    for step, batch in enumerate(batches):
        address = batch.data_ptr() if library == "torch" else batch.unsafe_buffer_pointer()
        assert address == addresses[2 * step]
        assert np.asarray(batch)[:, -1].tolist() == [2 * step, 2 * step + 1]


def test_batches_are_moved_on_the_workers(monkeypatch):
    torch, threads = optional("torch"), set()
    from_numpy = torch.from_numpy
    monkeypatch.setattr(
        torch, "from_numpy", lambda a: threads.add(threading.current_thread()) or from_numpy(a)
    )
    assert [b.device.type for b in dw.Loader(np.arange(4), 2, device="meta")] == ["meta"] * 2
    assert threads
    assert threading.current_thread() not in threads


def test_jax_narrows_nothing_in_silence(caplog):
    jax = optional("jax")
    device = jax.devices("cpu")[0]
    loader = dw.Loader(np.array([1, 2**40]), 1, device=device)
    assert loader.get().tolist() == [1]
    with pytest.raises(dw.BatchError, match="do not fit JAX's int32"):
        loader.get()
    list(dw.Loader(np.ones(4), 1, device=device, workers=1))
    assert caplog.text.count("from float64 to float32") == 1
    with jax.enable_x64(True):
        assert dw.Loader(np.array([2**40]), 1, device=device).get().tolist() == [2**40]


def test_a_wrong_device_is_refused_when_the_loader_is_made():
    with pytest.raises(TypeError, match="torch device"):
        dw.Loader(range(3), device=0)
    optional("torch")
    with pytest.raises(ValueError, match="cannot use device='cuda:99'"):
        dw.Loader(range(3), device="cuda:99")


@pytest.mark.parametrize("use", ["import dataworkers.torch", "dw.Loader([], device='cpu')"])
def test_a_missing_extra_is_named(use):
    done = run_script(f"sys.modules['torch'] = None; {use}")
    assert "needs torch: pip install 'dataworkers[torch]'" in done.stderr


def test_what_knows_how_to_move_does_so_and_bfloat16_reaches_jax():
    torch, jax = optional("torch"), optional("jax")
    pack = torch.nn.utils.rnn.pack_sequence
    packed = dw.Loader([torch.ones(2)] * 2, 2, collate=pack, device="meta").get()
    assert (packed.data.device.type, packed.batch_sizes.device.type) == ("meta", "cpu")
    for source in (torch.ones(2, dtype=torch.bfloat16), np.ones(2, jax.numpy.bfloat16)):
        batch = dw.Loader(source, 2, device=jax.devices("cpu")[0]).get()
        assert isinstance(batch, jax.Array)
        assert (batch.dtype, batch.tolist()) == (jax.numpy.bfloat16, [1, 1])


def test_mps_is_used_only_from_the_consumers_thread(monkeypatch):
    torch, threads = optional("torch"), set()
    monkeypatch.setattr(
        torch, "empty", lambda *_, device: SimpleNamespace(device=torch.device(device))
    )
    monkeypatch.setattr(
        ToTorch, "_copy", lambda _, tensor: threads.add(threading.current_thread()) or tensor
    )
    assert torch.cat(list(dw.Loader(np.arange(4), 2, device="mps"))).tolist() == [0, 1, 2, 3]
    assert threads == {threading.current_thread()}


@pytest.mark.timeout(120)
def test_each_jax_process_gives_its_own_rows_of_a_sharding():
    installed("jax")
    job = Path(__file__).with_name("jax_job.py")
    output = subprocess.check_output(
        loopback_only([sys.executable, job]), env=ENVIRONMENT, text=True
    )
    assert sorted(line for line in output.splitlines() if line.startswith("rank")) == [
        "rank 0: (8,) [[0, 1, 2, 3], [8, 9, 10, 11]]",
        "rank 1: (8,) [[4, 5, 6, 7], [12, 13, 14, 15]]",
    ]
