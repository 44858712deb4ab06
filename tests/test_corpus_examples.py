import contextlib
import functools
import os
import pickle
import re
import runpy
import signal
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from support import ENVIRONMENT, ROOT, installed, loopback_only, optional

import dataworkers as dw

SAVED, KILLED, STEPS = 10, 13, 20


@contextlib.contextmanager
def torchrun(folder, ranks, **variables):
    """Starts the language model. Whatever still runs at the end is killed."""
    # Imports take most of the time, so torchrun makes them once and forks its ranks.
    code = "import torch._dynamo, torch.distributed.run as run; run.main()"
    launcher = [sys.executable, "-c", code, "--start-method=fork", "--run-path"]
    launcher += ["--master-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    script = ROOT / "tests" / "frameworks" / "corpus_lm_job.py"
    options = [f"--steps={STEPS}", f"--save-every={SAVED}"]
    command = loopback_only([*launcher, script, folder, *options])
    environment = {**ENVIRONMENT, "GLOO_SOCKET_IFNAME": "lo", **variables}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as job:
        try:
            yield job
        finally:
            if job.poll() is None:
                tasks = Path(f"/proc/{job.pid}/task").glob("*/children")
                for pid in [job.pid, *" ".join(task.read_text() for task in tasks).split()]:
                    os.kill(int(pid), signal.SIGKILL)
            job.stdout.read()  # ends when every process has


def logged(folder, ranks):
    for rank in range(ranks):
        with (folder / f"{ranks}-{rank}.log").open("rb") as log:
            while log.peek():
                yield pickle.load(log)


def pieces(batches):
    """A sorted (origin, tokens) for each segment."""
    return sorted(
        (origins[row][segment], batch.values["inputs"][row][numbers == segment + 1].tolist())
        for batch, origins in batches
        for row, numbers in enumerate(batch.segments)
        for segment in range(numbers.max())
    )


@functools.cache
def texts(shard):
    read = dw.formats.parquet if str(shard).endswith(".parquet") else dw.formats.jsonl
    return [record["text"].encode() for record in read(shard)]


@pytest.mark.timeout(180)
def test_the_language_model_is_killed_on_two_ranks_and_resumes_on_three(tmp_path):
    installed("torch", "pyarrow")
    with torchrun(tmp_path, 2, HOLD_AT=str(KILLED)) as job:
        for _ in range(2):
            assert "holding\n" in job.stdout
    with torchrun(tmp_path, 3) as job:
        output = job.stdout.read()
        assert job.wait() == 0

    before, after = list(logged(tmp_path, 2)), list(logged(tmp_path, 3))
    assert [step for step, _ in before] == 2 * list(range(KILLED))
    assert [step for step, _ in after] == 3 * list(range(SAVED, STEPS))
    kept = [(step, rows) for step, rows in before if step < SAVED]
    trained = pieces(rows for _, rows in kept + after)

    torch = optional("torch")
    example = runpy.run_path(str(ROOT / "examples" / "corpus_lm.py"))
    # Every split gave equally many rows, so they are those of one rank that was never stopped.
    with example["training_loader"](tmp_path, shard=None) as alone:
        steps = alone.steps(2 * SAVED + 3 * (STEPS - SAVED), info=True)
        assert trained == pieces((batch, info.origins) for batch, info in steps)

    # By the files themselves, no token came twice, and only the windows in hand are not whole.
    documents = defaultdict(list)
    for origin, tokens in trained:
        documents[origin] += tokens
    unfinished = 0
    for (_, shard, record), tokens in documents.items():
        missing = np.bincount(list(texts(shard)[record][:-1]), minlength=256)
        missing -= np.bincount(tokens, minlength=256)
        assert missing.min() >= 0
        unfinished += missing.any()
    assert unfinished <= example["SPLITS"] * 2 * 32  # A window of a source holds 32 documents.
    assert unfinished < len(documents)
    prose = sum(len(tokens) for origin, tokens in documents.items() if origin[0] == "prose")
    assert prose / sum(map(len, documents.values())) == pytest.approx(0.7, abs=0.1)

    model = example["Model"]()
    model.load_state_dict(torch.load(tmp_path / "checkpoint.pt")["model"])
    held_out = dw.Shards(f"{tmp_path}/held-out-*", dw.formats.jsonl)
    tokens = sum(
        len(text) - 1
        for shard in tmp_path.glob("held-out-*")
        for text in texts(shard)
        if len(text) >= 20
    )
    with torch.no_grad():
        loss = sum(float(model(batch)) for batch in example["packed"](held_out)) / tokens
    printed = re.search(rf"validation loss (\S+) on {tokens} tokens", output)
    assert float(printed[1]) == pytest.approx(loss, abs=1e-5)
    assert loss < 0.7 * np.log(256)
    # The ranks' shares differ, so some needed filler.
    shares = [example["packed"](held_out, shard=(rank, 3)) for rank in range(3)]
    assert len({sum(1 for _ in share) for share in shares}) > 1


def test_the_pitches_of_the_audio_shards_are_in_input_order(tmp_path):
    command = [sys.executable, ROOT / "examples" / "audio_shards.py", tmp_path]
    output = subprocess.check_output(command, env=ENVIRONMENT, text=True)
    expected = [f"clip{number},{200 + 10 * number}" for number in range(200)]
    assert (tmp_path / "pitches.csv").read_text().splitlines() == expected
    assert int(re.fullmatch(r"200 clips, with (\d+)% padding\n", output)[1]) < 20
