import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import ENVIRONMENT, installed, loopback_only, run_script


@pytest.mark.timeout(300)
@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("library", ["accelerate", "trainer"])
def test_it_gives_torchs_batches_and_resumes_at_the_exact_one(tmp_path, library, processes):
    installed("accelerate", "transformers")
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    job = [Path(__file__).with_name("huggingface_job.py"), library, tmp_path]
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
    if library == "accelerate":
        assert done.stderr.count("does not shard a dw.Loader") == 2 * (processes > 1)


def test_prepare_says_so_if_it_replaces_a_loader():
    installed("accelerate")
    done = run_script(
        """
        import pytest, shutil, tempfile
        from accelerate import Accelerator
        import dataworkers, dataworkers.torch.data as ours
        accelerator = Accelerator(cpu=True)
        with pytest.warns(UserWarning, match="replaces this loader.*integrate"):
            accelerator.prepare(ours.DataLoader(range(4)))
        with pytest.raises(ValueError, match="call integrate before"):
            ours.integrate(accelerator)
        with pytest.raises(TypeError, match="Accelerator or a Trainer"):
            ours.integrate("accelerator")
        with pytest.raises(TypeError, match="needs the Trainer of transformers.*has no"):
            ours.integrate(type("Older", (), {"accelerator": accelerator})())

        ours.integrate(accelerator := Accelerator(cpu=True))
        loader = accelerator.prepare(ours.DataLoader(range(6), 2))
        assert [b.tolist() for b in accelerator.skip_first_batches(loader, 2)] == [[4, 5]]
        assert loader.stats().fetched_rows == 2
        assert len(list(loader)) == 3
        with pytest.warns(UserWarning, match="save_state will not save its place"):
            accelerator.prepare(dataworkers.Loader(range(4)))

        for order in (1, -1):  # in which the training and validation loaders are prepared
            ours.integrate(accelerator := Accelerator(cpu=True))
            train, validation = accelerator.prepare(*map(ours.DataLoader, [range(9)] * 2))[::order]
            next(running := iter(train)), next(iter(validation))
            accelerator.save_state(folder := tempfile.mkdtemp())
            accelerator.load_state(folder)
            shutil.rmtree(folder)
            with pytest.warns(UserWarning, match="had been left after 1"):
                next(iter(validation))
    """,
        timeout=50,
    )
    assert done.returncode == 0, done.stderr
