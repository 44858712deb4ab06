"""Files that threads can share safely are not warned of."""

import mmap

import numpy as np

from dataworkers.hazards.reach import find_unsafe


def test_an_npz_file_and_a_file_beside_its_map_are_safe(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, a=np.arange(3))
    (tmp_path / "b").write_text("b")
    with np.load(path) as arrays, path.open("rb") as file, (tmp_path / "b").open() as other:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        assert find_unsafe({"map": lambda: (arrays, file, mapped)}) is None
        assert find_unsafe({"map": lambda: file}) is not None
        assert "other" in find_unsafe({"map": lambda: (file, mapped, other)})[0]
