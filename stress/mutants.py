"""Breaks a copy of the engine in one way at a time, and checks that the tests notice each."""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
TESTS = ["tests/sources", "tests/batching/test_fixed.py", "tests/assembly", "tests/engine"]
TESTS += ["tests/executors/test_settings.py", "tests/executors/test_fidelity.py"]

MUTANTS = {  # the file, the right text and the wrong
    "drop the last rows": ("engine/buffer.py", "            self._batcher.end()\n", ""),
    "skip a worker's wake-up": (
        "engine/scheduler.py",
        "buffer.release(slot, self._skipped)\n                if self._idle or",
        "buffer.release(slot, self._skipped)\n                if",
    ),
    "skip the consumer's wake-up at a stop": (
        "engine/scheduler.py",
        "    def _wake_consumers(self) -> None:\n",
        "    def _wake_consumers(self) -> None:\n"
        "        if self._serving is None: self._consumers.clear()\n"
        "        self.wake_consumers = lambda: None\n",
    ),
    "save the producer's position": (
        "engine/buffer.py",
        "            slot.nbytes = outcome.nbytes or 0\n",
        "            slot.nbytes = outcome.nbytes or 0\n"
        "            self.position.latest = outcome.coverage; self.position.catch_up()\n",
    ),
    "deliver in order of arrival": (
        "sources/batchers.py",
        "ResultQueue() if options.ordered else ArrivalQueue()",
        "ArrivalQueue()",
    ),
    "ignore the byte bound": ("engine/buffer.py", "limits.nbytes - nbytes", "limits.nbytes"),
    "turn a failure into the end": (
        "engine/buffer.py",
        "self._ending = entry\n",
        "self._ending = End(0)\n",
    ),
    "shuffle by seed plus epoch": (
        "sources/orders.py",
        "Use.ORDER, options.seed, position.began",
        "Use.ORDER, options.seed + position.began, 0",
    ),
    "recycle memory that is in use": (
        "assembly/memory.py",
        "return np.ndarray(shape, dtype, lease)",
        "return np.ndarray(shape, dtype, block)",
    ),
    "keep the user's buffer": (
        "work/user_code.py",
        "snapshot(_Mapped.__getitem__(self, key))",
        "_Mapped.__getitem__(self, key)",
    ),
    "let map change the source": (
        "work/user_code.py",
        "item if private or self._map_only_reads else copy_for_map(item)",
        "item",
    ),
    "lose the caller's settings": ("engine/controller.py", "        code.settings = new\n", ""),
    "trust a replay": (
        "sources/stream_plan.py",
        "self._checksum = checksum(item[1], self._checksum)",
        "pass",
    ),
    "forget a partly delivered chunk": (
        "engine/state.py",
        'Ranges(done)) for place, rows, done in state["parts"]}',
        "Ranges(done)) for place, rows, done in []}",
    ),
    "let a dropped loader's workers live": (
        "engine/controller.py",
        'if hasattr(self, "_pool"):',
        "if False:",
    ),
}


def first_failure(file: str, right: str, wrong: str) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        for name in ("dataworkers", "tests"):
            shutil.copytree(ROOT / name, Path(folder, name))
        shutil.copy(ROOT / "pyproject.toml", folder)
        path = Path(folder, "dataworkers", file)
        assert path.read_text().count(right) == 1, f"{file} has changed; update this mutant"
        path.write_text(path.read_text().replace(right, wrong))
        command = [sys.executable, "-m", "pytest", "-x", "-q", "--tb=no", *TESTS]
        output = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout
    failure = re.search(r"^(?:FAILED|ERROR) (\S+::\S+)", output, re.M)
    return failure and failure[1]


def main() -> None:
    missed = 0
    file, right, _ = next(iter(MUTANTS.values()))
    if test := first_failure(file, right, right):
        sys.exit(f"{test} fails without a mutant, so it would seem to catch them all")
    for name, mutant in MUTANTS.items():
        test = first_failure(*mutant)
        missed += test is None
        print(f"{name}: {test or 'NOT CAUGHT'}", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
