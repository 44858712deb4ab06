"""What a loader makes of a launcher's variables, which these tests set themselves."""

import os
import sys
from types import SimpleNamespace

import pytest
from support import rows

import dataworkers as dw
from dataworkers.environment import machine

SLURM = {"SLURM_PROCID": 0, "SLURM_NTASKS": 8, "SLURM_STEP_NUM_TASKS": 8, "SLURM_STEP_ID": 0}
LIGHTNING = {"WORLD_SIZE": 4, "LOCAL_RANK": 1, "NODE_RANK": 0}


@pytest.fixture
def launch(monkeypatch):
    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "PMI_")) or name.endswith(("RANK", "WORLD_SIZE")):
            monkeypatch.delenv(name)
    return set_variables


def automatic():
    return dw.Loader(range(16), 2, shard="auto", last="pad")


def test_a_job_of_several_ranks_must_state_its_shard(launch):
    for variables in (LIGHTNING, {"RANK": 1}):
        launch(**variables)
        with pytest.raises(ValueError, match=r"has no shard.*4 ranks"):
            list(dw.Loader(range(6), 4))
        assert rows(dw.Loader(range(6), 4, shard=(0, 1))) == list(range(6))


def test_a_command_in_sruns_shell_is_refused_but_sruns_own_is_not(launch):
    launch(**SLURM, SLURM_PTY_PORT=1, SLURM_TASK_PID=os.getppid())
    with pytest.raises(ValueError, match="srun did not start this process"):
        automatic()
    assert rows(dw.Loader(range(6), 4)) == list(range(6))
    launch(SLURM_TASK_PID=os.getpid())
    assert rows(automatic()) == [0, 1]


@pytest.mark.parametrize("outer", [{}, SLURM | {"SLURM_NTASKS": 1, "SLURM_STEP_NUM_TASKS": 1}])
def test_a_world_size_with_no_rank_is_refused(launch, outer):
    launch(**outer, **LIGHTNING)
    with pytest.raises(ValueError, match="WORLD_SIZE=4 but no RANK"):
        automatic()


@pytest.mark.parametrize(("gpus", "cores"), [(0, 16), (2, 32), (8, 16)])
def test_a_rank_that_lightning_started_takes_its_share_of_the_cores(
    launch, monkeypatch, gpus, cores
):
    torch = SimpleNamespace(cuda=SimpleNamespace(device_count=lambda: gpus))
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(64)), raising=False)
    monkeypatch.setattr(machine, "cpu_quota", lambda: 64)
    launch(**LIGHTNING)
    assert machine.usable_cores() == cores
