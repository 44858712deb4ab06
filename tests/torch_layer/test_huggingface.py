import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import ENVIRONMENT, installed, loopback_only


@pytest.mark.timeout(300)
@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("library", ["accelerate", "trainer"])
def test_it_gives_torchs_batches_and_resumes_at_the_exact_one(
    request, tmp_path, library, processes
):
    installed("accelerate", "transformers")
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    job = [Path(__file__).with_name("huggingface_job.py"), library, tmp_path]
    job += ["--thorough"] * request.config.getoption("thorough")
    command = loopback_only([sys.executable, *launcher * (processes > 1), *job])
    environment = ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(processes)]
    assert [rank.pop("failures") for rank in ranks] == [{}] * processes

    for case in ranks[0]:
        first_epoch = [
            n for rank in ranks for step in rank[case]["whole"]["seen"][:6] for n in step[0]
        ]
        assert sorted(first_epoch) == list(range(24))
        assert ranks[0][case]["whole"]["fetched"]
        for runs in (rank[case] for rank in ranks):
            whole = runs.pop("whole")["seen"]
            assert whole == runs.pop("torch")["seen"], case
            for step, resumed in runs.items():
                assert resumed["seen"] == whole[int(step) :], (case, step)
                if case.startswith("Rows"):
                    rest = [n for indices, *_ in resumed["seen"] for n in indices]
                    assert sorted(n for _, n in resumed["fetched"]) == sorted(rest)
