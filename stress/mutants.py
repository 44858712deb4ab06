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

MUTANTS = {  # the file, the right text and the wrong
    "drop the last rows": ("engine/window.py", "            self.grouper.end()\n", ""),
    "skip a worker's wake-up": (
        "feed.py",
        "self._list_skips()\n        self._dispatcher.wake()\n",
        "self._list_skips()\n",
    ),
    "skip the consumer's wake-up at a stop": (
        "feed.py",
        "in list(self._dispatcher.consumers):",
        "in ():",
    ),
    "save the producer's position": (
        "engine/window.py",
        "            ticket.nbytes = outcome.nbytes\n",
        "            ticket.nbytes = outcome.nbytes\n"
        "            self.position.latest = outcome.coverage; self.position.catch_up()\n",
    ),
    "deliver in order of arrival": (
        "pipeline.py",
        "Line() if self.options.ordered else ArrivalLine()",
        "ArrivalLine()",
    ),
    "ignore the byte bound": ("engine/window.py", " and nbytes < self._bounds.nbytes", ""),
    "turn a failure into the end": (
        "engine/window.py",
        "self._ending = entry.failure._replace(remark=self._list_skips())",
        "self._ending = End(0)",
    ),
    "shuffle by seed plus epoch": (
        "pipeline.py",
        "Use.ORDER, options.seed, position.began",
        "Use.ORDER, options.seed + position.began, 0",
    ),
    "recycle memory that is in use": (
        "assembly/memory.py",
        "return np.ndarray(shape, dtype, lease)",
        "return np.ndarray(shape, dtype, block)",
    ),
    "keep the user's buffer": (
        "work/recipe.py",
        "append(snapshot(self.mapped(",
        "append((self.mapped(",
    ),
    "forget a partly delivered chunk": (
        "state.py",
        'Ranges(done)) for place, rows, done in state["parts"]}',
        "Ranges(done)) for place, rows, done in []}",
    ),
    "let a dropped loader's workers live": (
        "feed.py",
        'if hasattr(self, "_crew"):',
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
    for name, mutant in MUTANTS.items():
        test = first_failure(*mutant)
        missed += test is None
        print(f"{name}: {test or 'NOT CAUGHT'}", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
