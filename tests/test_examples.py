import contextlib
import os
import re
import runpy
import signal
import subprocess
import sys
import threading
from functools import partial
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from support import ENVIRONMENT, PATIENCE, ROOT, installed, loopback_only, optional

import dataworkers as dw


def run_example(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(
        command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def numbers_after(label, output):
    return [float(number) for number in re.findall(rf"{label} (\d+\.\d+)", output)]


@pytest.mark.slow
def test_the_character_rnn_beats_the_unigram_baseline():
    output = run_example("char_rnn.py", "--steps", "200")
    assert (
        numbers_after("validation loss", output)[-1] < 0.8 * numbers_after("baseline:", output)[0]
    )
    assert "train: 12,800 rows in 200 batches" in output


@pytest.mark.parametrize("limits", [{}, {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}])
def test_the_character_rnn_gives_blas_one_thread(limits):
    installed("threadpoolctl")
    code = (
        "import runpy, sys, threadpoolctl; runpy.run_path(sys.argv[1]); "
        "print(max([pool['num_threads'] for pool in threadpoolctl.threadpool_info()], default=1))"
    )
    unlimited = {name: value for name, value in ENVIRONMENT.items() if "_THREADS" not in name}
    command = [sys.executable, "-c", code, ROOT / "examples" / "char_rnn.py"]
    assert subprocess.check_output(command, env=unlimited | limits, text=True) == "1\n"


def test_the_plain_loop_finds_the_weights():
    assert "epoch 2: weights [2.0, -1.0, 0.5]" in run_example("plain_loop.py")


@pytest.mark.timeout(180)
def test_ddp_resumes_after_sigkill_to_the_same_weights(tmp_path):
    torch = optional("torch")
    optional("sklearn")
    script = ROOT / "examples" / "ddp_digits.py"

    def launch(folder, epochs):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
        command = [
            *torchrun,
            "--master-addr",
            "127.0.0.1",
            script,
            tmp_path / folder,
            f"--epochs={epochs}",
        ]
        environment = {**ENVIRONMENT, "GLOO_SOCKET_IFNAME": "lo"}
        return subprocess.Popen(
            loopback_only(command), env=environment, stdout=subprocess.PIPE, text=True
        )

    def finish(folder, epochs):
        with launch(folder, epochs) as job:
            output = job.stdout.read()
        assert job.returncode == 0
        return output, torch.load(tmp_path / folder / "weights.pt")

    with launch("killed", 10**6) as job:
        try:
            assert any(line.startswith("epoch 1") for line in job.stdout)
        finally:
            ranks = " ".join(
                p.read_text() for p in Path(f"/proc/{job.pid}/task").glob("*/children")
            )
            for pid in (job.pid, *map(int, ranks.split())):
                os.kill(pid, signal.SIGKILL)
        job.stdout.read()  # ends when every process has
    saved = torch.load(tmp_path / "killed" / "checkpoint.pt")["loader"]
    assert saved["step"] in (10, 20)  # of 22

    output, weights = finish("killed", saved["epoch"] + 2)
    assert "epoch 0" not in output
    _, uninterrupted = finish("whole", saved["epoch"] + 2)
    assert all(torch.equal(weights[name], uninterrupted[name]) for name in uninterrupted)

    example = runpy.run_path(str(script))
    model = example["make_model"]()
    model.load_state_dict(weights)
    images, labels = dw.Loader(example["digits"](slice(1440, None)), 1000).get()
    correct = (model(torch.from_numpy(images)).argmax(1).numpy() == labels).sum()
    assert f"validation: {correct} of 357 correct" in output
    assert correct > 250


def test_the_gru_learns_from_buckets():
    installed("torch")
    baseline, reached = numbers_after("error rate", run_example("bucketed_gru.py", "--epochs=1"))
    assert reached < 0.7 * baseline


def test_the_language_model_learns_from_lanes():
    installed("torch")
    output = run_example("stateful_lm.py", "--epochs=1")
    assert numbers_after("validation loss", output)[0] < 0.7 * numbers_after("baseline:", output)[0]


@pytest.mark.slow
def test_the_forecaster_beats_the_last_value_and_writes_its_predictions_in_order(tmp_path):
    installed("torch", "pyarrow")
    baseline, *_, reached = numbers_after("error", run_example("forecast.py", tmp_path))
    assert reached < 0.5 * baseline
    rows = [line.split(",") for line in (tmp_path / "forecasts.csv").read_text().splitlines()]
    assert [(row[0], int(row[1])) for row in rows] == [
        (f"station-{number}", hour) for number in range(6) for hour in range(800, 989)
    ]


@pytest.mark.slow
def test_pretraining_finds_the_file_behind_its_loss_spike(tmp_path):
    output = run_example("pretrain_tokens.py", tmp_path)
    assert numbers_after("validation loss", output)[0] < 0.5 * np.log(256)
    assert "the same batch as in training: True" in output
    file, offset = re.search(r"worst row: (\S+) at token (\d+)", output).groups()
    assert Path(file).name == "005.bin"
    assert 2000 - 64 < int(offset) < 2200


@pytest.mark.slow
def test_the_recommender_learns_from_a_table_larger_than_its_memory():
    installed("pyarrow")
    output = run_example("recommender.py")
    assert numbers_after("accuracy", output)[0] > numbers_after("baseline", output)[0] + 0.1
    (table,), (cap,), (held,) = (numbers_after(word, output) for word in ("table", "cap", "held"))
    assert held < cap < table / 2


def test_the_jax_step_learns_and_compiles_once():
    installed("jax")
    output = run_example("jax_step.py")
    assert numbers_after("accuracy", output)[-1] > 0.95
    assert output.count("on 1001 rows") == 3
    assert "compilations: 1" in output


def test_keras_learns():
    installed("jax", "keras")
    assert numbers_after("accuracy", run_example("keras_fit.py"))[2] > 0.9


@pytest.mark.parametrize(
    ("name", "needs", "output"),
    [
        ("jpeg_folder", "PIL", "(16, 48, 48, 3), (1, 48, 48, 3)]\nskipped ['7.jpg']"),
        ("parquet", "pyarrow", "(10, 100): 1000 different rows"),
        ("hdf5", "h5py", "(10, 100, 3): 1000 different rows"),
        ("memory_map", "numpy", "(10, 100, 3): 1000 different rows"),
        ("hugging_face", "datasets", "(100, 7): 1000 different rows"),
        ("http_store", "numpy", "(100, 10, 3): 1000 different rows"),
    ],
)
def test_the_recipes_deliver_their_rows(name, needs, output):
    installed(needs)
    assert output in run_example(f"recipes/{name}.py")


@pytest.mark.parametrize("status", [206, 302, 404, 503])
def test_the_http_recipe_fails_on_any_status_but_200(status):
    class Store(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            body = np.full(3, int(self.path[1:]), np.int64).tobytes()  # valid even in an error
            self.send_response(status if self.path == "/7" else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def read(**options):
        connection = HTTPConnection(*server.server_address, timeout=PATIENCE)
        loader = dw.Loader([6, 7, 8], 3, map=partial(download, connection), workers=1, **options)
        with contextlib.closing(connection), loader:
            return loader.get().tolist()

    download = runpy.run_path(str(ROOT / "examples" / "recipes" / "http_store.py"))["download"]
    with HTTPServer(("127.0.0.1", 0), Store) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            with pytest.raises(OSError, match=f"answered {status} .* for key 7"):
                read()
            assert read(max_skips=1) == [[6, 6, 6], [8, 8, 8]]
        finally:
            server.shutdown()


def test_serving_from_an_export_equals_training():
    output = run_example("train_then_serve.py")
    assert numbers_after("accuracy", output)[0] > 0.97
    assert "the same as in training: True" in output
