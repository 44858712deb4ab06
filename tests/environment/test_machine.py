import math

import pytest

from dataworkers.environment import machine

LEGACY = {"cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("group", "files", "cores"),
    [
        ("0::/", {}, math.inf),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/pod/job", {"pod/cpu.max": "200000 100000", "pod/job/cpu.max": "800000 100000"}, 2),
        ("3:cpu,cpuacct:/docker/a", {"cpu/cpu.cfs_quota_us": "50000", **LEGACY}, 0.5),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", **LEGACY}, math.inf),
        ("", {"cpu.max": "100000 0"}, math.inf),
    ],
)
def test_the_tightest_cgroup_quota_counts(tmp_path, group, files, cores):
    paths = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": group, **paths}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert machine.cpu_quota(tmp_path) == cores


@pytest.mark.parametrize(("quota", "cores"), [(math.inf, 6), (2.5, 3), (0.1, 1), (64, 6)])
def test_usable_cores_are_within_the_affinity_and_the_quota(monkeypatch, quota, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(6)), raising=False)
    monkeypatch.setattr(machine, "cpu_quota", lambda: quota)
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(
    ("variables", "own", "quota", "cores"),
    [
        ({"LOCAL_WORLD_SIZE": "8"}, 64, math.inf, 8),
        ({"LOCAL_WORLD_SIZE": "8"}, 8, math.inf, 8),
        ({"LOCAL_WORLD_SIZE": "8"}, 64, 16, 2),
        ({"LOCAL_WORLD_SIZE": "128"}, 64, math.inf, 1),
        ({"LOCAL_WORLD_SIZE": "8", "TORCHELASTIC_RUN_ID": "none"}, 16, math.inf, 2),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 32, math.inf, 16),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),2", "SLURM_NODEID": "2"}, 64, math.inf, 32),
    ],
)
def test_the_ranks_on_a_machine_share_its_cores(monkeypatch, variables, own, quota, cores):
    monkeypatch.setattr("os.environ", variables)
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(own)), raising=False)
    monkeypatch.setattr(machine, "cpu_quota", lambda: quota)
    assert machine.usable_cores() == cores
