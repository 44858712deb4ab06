"""Runs the body of a test on each rank of a real job.

One server for each test module imports torch and forks the ranks, so a job starts in a moment.
"""

import ast
import contextlib
import functools
import importlib
import inspect
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
import pytest
from support import ENVIRONMENT, PATIENCE, ROOT, loopback_only


@pytest.fixture(scope="module")
def job_server(request):
    path = Path(request.module.__file__)
    command = loopback_only([sys.executable, "-m", __name__, f"{path.parent.name}.{path.stem}"])
    environment = ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT / "tests", env=environment, **pipes) as server:
        yield server


def on_ranks(count, backend="gloo"):
    """The test gets its `rank`, and runs in a folder that the ranks share.

    Its other arguments must be literals. With no `backend`, it makes its own group.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(job_server, **arguments):
            request, answered = (body.__name__, count, backend, arguments), None
            print(repr(request), file=job_server.stdin, flush=True)
            while answered != request:  # A test that timed out has left its reply unread.
                answered, failure = ast.literal_eval(job_server.stdout.readline())
            if failure:
                pytest.fail(failure, pytrace=False)

        rank, *others = inspect.signature(body).parameters.values()
        test.__signature__ = inspect.Signature([rank.replace(name="job_server"), *others])
        return test

    return decorate


def gather(value):
    """Each rank's value. It also waits for all of them."""
    distributed = sys.modules["torch.distributed"]
    values = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def _be_a_rank(body, rank, count, backend, folder, report):
    import torch.distributed as distributed

    np.random.seed(), sys.modules["torch"].seed()  # as in processes that a launcher starts
    os.chdir(folder)
    signal.alarm(2 * PATIENCE)
    try:
        if backend is not None:
            # The server has its own network namespace, so the port is free.
            store = distributed.TCPStore("127.0.0.1", 29500, count, is_master=not rank)
            patience = timedelta(seconds=PATIENCE)
            distributed.init_process_group(
                backend, store=store, rank=rank, world_size=count, timeout=patience
            )
        body(rank)
        report.send("")
    except BaseException:
        report.send(f"on rank {rank}:\n{traceback.format_exc()}")
    signal.pause()  # The others may still need this rank's store and connections.


def _run_job(body, count, backend):
    """The first failure of a rank, or an empty string."""
    context, reports = multiprocessing.get_context("fork"), []
    with contextlib.ExitStack() as job:
        folder = job.enter_context(tempfile.TemporaryDirectory())
        for rank in range(count):
            near, far = context.Pipe(duplex=False)
            arguments = (body, rank, count, backend, folder, far)
            process = context.Process(target=_be_a_rank, args=arguments)
            with far:
                process.start()
            job.callback(process.join)
            job.callback(process.kill)
            reports.append(near)
        while reports:
            reports.remove(ready := wait(reports)[0])
            try:
                if failure := ready.recv():
                    return failure
            except EOFError:
                return "a rank crashed or hung"
    return ""


if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the ranks print must not pass for a reply.
    module = importlib.import_module(sys.argv[1])
    for line in sys.stdin:
        name, count, backend, arguments = request = ast.literal_eval(line)
        body = functools.partial(getattr(module, name).__wrapped__, **arguments)
        print(repr((request, _run_job(body, count, backend))), file=replies, flush=True)
