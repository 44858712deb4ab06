import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import ENVIRONMENT, installed, loopback_only

STEPS_DONE = {"step-6": 6, "step-8": 8}  # in the middle of an epoch, and on its last batch


@pytest.mark.timeout(180)
@pytest.mark.parametrize(
    ("kind", "devices"),
    [("drop-in", 1), ("drop-in", 2), ("generator", 1)],
)
def test_it_fits_validates_and_resumes_with_the_same_batches(tmp_path, devices, kind):
    installed("lightning")
    job = Path(__file__).with_name("lightning_job.py")
    command = loopback_only(
        [sys.executable, job, tmp_path, str(devices), *STEPS_DONE, "epoch-0", kind]
    )
    network = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    done = subprocess.run(command, env=ENVIRONMENT | network, cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert (b"Give the loader a generator" in done.stderr) == (kind == "drop-in")
    has_other_orders = (kind, devices) == ("drop-in", 1)  # after a checkpoint on a last batch
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(devices)]

    orders = [
        [
            row
            for runs in ranks
            for n, rows in runs["whole"]["trained"]
            if n == epoch
            for row in rows
        ]
        for epoch in range(3)
    ]
    assert all(sorted(order) == list(range(16)) for order in orders)
    assert orders[0] != orders[1] != orders[2]
    assert sorted(row for runs in ranks for row in runs["whole"]["validated"]) == list(range(10))
    for runs in ranks:
        for name, steps in STEPS_DONE.items():
            resumed, whole = runs[name]["trained"], runs["whole"]["trained"][steps:]
            if has_other_orders and name == "step-8":
                assert sorted(row for _, rows in resumed for row in rows) == list(range(16))
            else:
                assert resumed == whole, name
        # From the end of an epoch Lightning loads no loader's state, so only the steps must agree.
        assert [epoch for epoch, _ in runs["epoch-0"]["trained"]] == [1] * 4 + [2] * 4
    if devices == 1:
        assert ranks[0]["fabric"] == [list(range(16)), 16]
        assert ranks[0]["stream, resumed"]["trained"] == ranks[0]["stream"]["trained"][3:]
    if devices == 1 and not has_other_orders:
        assert ranks[0]["limited, resumed"]["trained"] == ranks[0]["limited"]["trained"][3:]
