"""Files that threads can share safely are not warned of."""

import mmap

import numpy as np

import dataworkers as dw
from dataworkers.hazards.reach import find_unsafe, within_reach


def test_an_npz_file_and_a_file_beside_its_map_are_safe(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, a=np.arange(3))
    (tmp_path / "b").write_text("b")
    with np.load(path) as arrays, path.open("rb") as file, (tmp_path / "b").open() as other:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        assert find_unsafe({"map": lambda: (arrays, file, mapped)}) is None
        assert find_unsafe({"map": lambda: file}) is not None
        assert "other" in find_unsafe({"map": lambda: (file, mapped, other)})[0]


def test_a_loader_leads_to_the_users_objects_but_not_into_its_engine():
    rows, transform = list(range(8)), lambda batch: batch
    with dw.Loader(rows, 2, transform=transform) as loader:
        loader.get()
        found = [value for _, value in within_reach({"map": lambda: loader})]
    assert any(value is rows for value in found)
    assert any(value is transform for value in found)
    assert not {"Scheduler", "EpochBuffer"} & {type(value).__name__ for value in found}
