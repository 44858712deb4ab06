"""Breaks a copy of the package in one way at a time, and checks that a test notices each.

python stress/mutants.py [NAME ...]

A mutant whose tests need an optional library is not caught unless that is installed.
"""

from __future__ import annotations

import argparse
import compileall
import contextlib
import os
import py_compile
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
TEST_SECONDS = 30  # after which a test fails, unless it has a limit of its own
RUN_SECONDS = 400  # after which pytest is killed, which in itself catches nothing
# Any failing example will do, and looking for the smallest can take minutes.
NO_SHRINKING = """
settings.register_profile("mutants", settings.default, phases=["explicit", "generate"])
settings.load_profile("mutants")
"""


class Mutant(NamedTuple):
    name: str
    file: str  # in dataworkers/
    right: str  # it must occur once there
    wrong: str
    tests: str  # in tests/, with spaces between them


HUGGING_FACE = (
    "torch_layer/test_huggingface.py::test_it_gives_torchs_batches_and_resumes_at_the_exact_one"
)

MUTANTS = [
    # The engine
    Mutant(
        "engine-drops-last-rows",
        "engine/buffer.py",
        "            self._batcher.end()\n",
        "",
        "batching/test_fixed.py",
    ),
    Mutant(
        "engine-leaves-workers-asleep",
        "engine/scheduler.py",
        "if self._idle or self._consumers or self._reading_worker:",
        "if self._consumers or self._reading_worker:",
        "engine/test_order.py",
    ),
    Mutant(
        "engine-leaves-consumer-asleep-at-stop",
        "engine/scheduler.py",
        "    def _wake_consumers(self) -> None:\n",
        "    def _wake_consumers(self) -> None:\n"
        "        if self._serving is None: self._consumers.clear()\n"
        "        self.wake_consumers = lambda: None\n",
        "engine/test_lifetime.py",
    ),
    Mutant(
        "engine-stops-many-and-wakes-no-consumer",
        "engine/scheduler.py",
        "for wakeup in self._consumers[:]:",
        "for wakeup in ():",
        "engine/test_lifetime.py",
    ),
    Mutant(
        "engine-saves-producers-position",
        "engine/buffer.py",
        "            slot.nbytes = outcome.nbytes or 0\n",
        "            slot.nbytes = outcome.nbytes or 0\n"
        "            self.position.latest = outcome.coverage; self.position.catch_up()\n",
        "engine/test_state.py",
    ),
    Mutant(
        "engine-delivers-in-order-of-arrival",
        "sources/batchers.py",
        "ResultQueue() if options.ordered else ArrivalQueue()",
        "ArrivalQueue()",
        "engine/test_order.py",
    ),
    Mutant(
        "engine-ignores-byte-bound",
        "engine/buffer.py",
        "limits.nbytes - nbytes",
        "limits.nbytes",
        "engine/test_bounds.py",
    ),
    Mutant(
        "engine-turns-failure-into-end",
        "engine/buffer.py",
        "self._ending = entry\n",
        "self._ending = End(0)\n",
        "engine/test_errors.py",
    ),
    Mutant(
        "engine-shuffles-by-seed-plus-epoch",
        "sources/orders.py",
        "Use.ORDER, options.seed, position.began",
        "Use.ORDER, options.seed + position.began, 0",
        "sources/test_shuffle.py engine/test_order.py",
    ),
    Mutant(
        "engine-recycles-memory-in-use",
        "assembly/memory.py",
        "return np.ndarray(shape, dtype, lease)",
        "return np.ndarray(shape, dtype, block)",
        "assembly/test_ownership.py assembly/test_fast_paths.py",
    ),
    Mutant(
        "engine-keeps-users-buffer",
        "work/user_code.py",
        "snapshot(_Mapped.__getitem__(self, key))",
        "_Mapped.__getitem__(self, key)",
        "assembly/test_ownership.py",
    ),
    Mutant(
        "engine-lets-map-change-source",
        "work/user_code.py",
        "item if private or self._map_only_reads else copy_for_map(item)",
        "item",
        "assembly/test_ownership.py assembly/test_copies.py",
    ),
    Mutant(
        "engine-loses-callers-settings",
        "engine/controller.py",
        "        code.settings = new\n",
        "",
        "executors/test_settings.py",
    ),
    Mutant(
        "engine-trusts-replay",
        "sources/stream_plan.py",
        "self._checksum = checksum(item[1], self._checksum)",
        "pass",
        "sources/test_replay.py",
    ),
    Mutant(
        "engine-forgets-partly-delivered-chunk",
        "engine/state.py",
        'Ranges(done)) for place, rows, done in state["parts"]}',
        "Ranges(done)) for place, rows, done in []}",
        "engine/test_state.py",
    ),
    Mutant(
        "engine-lets-dropped-loaders-workers-live",
        "engine/controller.py",
        'if hasattr(self, "pool"):',
        "if False:",
        "engine/test_lifetime.py",
    ),
    Mutant(
        "ctrl-c-keeps-half-changed-buffer",
        "engine/consumer.py",
        "            controller.recover_from_interrupt()\n",
        "",
        "engine/test_interrupts.py",
    ),
    Mutant(
        "ctrl-c-strikes-only-copy",
        "engine/inline.py",
        "with ctrl_c_deferred():\n            return super()._exchange(",
        "return super()._exchange(",
        "engine/test_interrupts.py",
    ),
    # Splits, and what is built on them
    Mutant(
        "splits-lose-last-output-of-record",
        "splits/supply.py",
        "if output + 1 < outputs:",
        "if output + 2 < outputs:",
        "splits/test_resume.py",
    ),
    Mutant(
        "merge-keeps-one-ranks-turns",
        "splits/progress.py",
        'for part in parts for number in part["waiting"]',
        'for number in first["waiting"]',
        "splits/test_resume.py",
    ),
    Mutant(
        "merge-skips-splits-that-are-behind",
        "splits/progress.py",
        "min(mark.epoch for mark in own.values())",
        "max(mark.epoch for mark in own.values())",
        "splits/test_resume.py",
    ),
    Mutant(
        "shards-wait-for-absent-worker",
        "splits/requests.py",
        "max(self._at_once[deal], self._open[deal] + 1)",
        "self._at_once[deal]",
        "splits/test_mix.py",
    ),
    Mutant(
        "shards-keep-one-order",
        "sources/shard_deal.py",
        "self._key = (options.seed, start.began, self._source)",
        "self._key = (options.seed, 0, self._source)",
        "sources/test_shard_files.py",
    ),
    Mutant(
        "shards-buffer-draws-anew-on-resume",
        "splits/split.py",
        "for key in own.buffer], own.drawn)",
        "for key in own.buffer], 0)",
        "splits/test_resume.py",
    ),
    Mutant(
        "mix-repeats-rows-in-third-stage",
        "sources/mix_order.py",
        "taken = [sum(pair) for pair in zip(taken, counts, strict=True)]",
        "taken = counts",
        "splits/test_mix.py",
    ),
    Mutant(
        "mix-counts-tokens-that-are-cut",
        "splits/mixer.py",
        "int(min(sample[1], self._most_tokens))",
        "sample[1]",
        "splits/test_mix.py",
    ),
    Mutant(
        "pack-repeats-start-of-document",
        "splits/pools.py",
        "return Piece(sample, start, start + steps)",
        "return Piece(sample, 0, steps)",
        "batching/test_options.py",
    ),
    Mutant(
        "even-passes-filler-for-real-rows",
        "splits/step.py",
        "outcome.indices = np.full(np.shape(outcome.indices), -1, np.int64)",
        "pass",
        "splits/test_even.py",
    ),
    Mutant(
        "even-ends-rank-alone",
        "engine/ranks.py",
        "else share > 0",
        "else batch.rows > 0",
        "splits/test_even.py",
    ),
    # Calls and back ends
    Mutant(
        "retry-draws-other-numbers",
        "work/user_code.py",
        "                scope.restart_draws()\n",
        "",
        "core/test_retries.py",
    ),
    Mutant(
        "retry-repeats-shards-records",
        "splits/reading.py",
        "max(want.start, floor)",
        "want.start",
        "core/test_retries.py sources/test_shard_files.py",
    ),
    Mutant(
        "async-answers-in-order-of-arrival",
        "executors/awaiting.py",
        "answers.pop(scope.row, None)",
        "answers.pop(next(iter(answers), None), None)",
        "executors/test_async.py",
    ),
    Mutant(
        "cached-items-share-memory",
        "sources/cache_file.py",
        "np.empty(_HEADER.size + size, np.uint8).data",
        'vars(self).setdefault(f"_{place}", np.empty(_HEADER.size + size, np.uint8)).data',
        "sources/test_cached.py",
    ),
    Mutant(
        "cached-repeats-draws-unrefused",
        "sources/cached.py",
        "scope.has_drawn and not had_drawn:",
        "scope.has_drawn and scope.epoch:",
        "sources/test_cached.py",
    ),
    Mutant(
        "fork-shares-a-files-position",
        "environment/descriptors.py",
        "    os.dup2(own, file.descriptor, os.get_inheritable(file.descriptor))\n",
        "",
        "hazards/test_conformance.py",
    ),
    Mutant(
        "fork-keeps-its-connections",
        "environment/descriptors.py",
        "        dead_end.replace(descriptor)\n",
        "        pass\n",
        "hazards/test_conformance.py",
    ),
    Mutant(
        "worker-hides-its-changes",
        "executors/guard.py",
        "return self._watch.change()",
        "return None",
        "hazards/test_conformance.py",
    ),
    Mutant(
        "held-generators-are-cloned",
        "environment/seeding.py",
        "            generators.seed(generator, _seeds(own_key)[0])\n",
        "",
        "hazards/test_conformance.py",
    ),
    Mutant(
        "loops-changes-are-missed",
        "engine/controller.py",
        "            self.follow_changes(thorough=True)\n",
        "",
        "hazards/test_conformance.py",
    ),
    Mutant(
        "stream-takes-back-delivered-items",
        "sources/stream_plan.py",
        " if item[0] not in self._done)",
        ")",
        "hazards/test_moves.py",
    ),
    Mutant(
        "fork-shares-batches-with-child",
        "executors/arena.py",
        "        block.make_private(content)\n",
        "",
        "executors/test_fork.py executors/test_process.py",
    ),
    # The drop-in
    Mutant(
        "drop-in-seeds-numpy-alike",
        "torch/internals.py",
        "_generate_state(base_seed, worker_id)",
        "_generate_state(base_seed, 0)",
        "torch_layer/test_same_bytes.py",
    ),
    Mutant(
        "drop-in-marks-no-draws",
        "torch/data/worker.py",
        "if snapshot.draws or self._snapshotter.stateful else None",
        "if self._snapshotter.stateful else None",
        "torch_layer/test_resume.py",
    ),
    Mutant(
        "accelerate-refetches-with-later-draws",
        "torch/data/huggingface/wrappers.py",
        "            generators.write(generators.GLOBALS, loaded.position.draws)\n",
        "",
        f"{HUGGING_FACE}[accelerate-1]",
    ),
    Mutant(
        "trainer-saves-past-unused-batches",
        "torch/data/huggingface/trainer.py",
        "earlier[1] if earlier and earlier[0] == trainer.state.global_step else loader.place()",
        "loader.place()",
        f"{HUGGING_FACE}[trainer-1]",
    ),
    # Formats
    Mutant(
        "jsonl-loses-unended-line",
        "formats/json_lines.py",
        "values = _parse_with_care(line)",
        "values = _parse_with_care(line)[:0]",
        "formats/test_json_lines.py",
    ),
    Mutant(
        "tar-joins-samples-across-folders",
        "formats/tar_samples.py",
        'key != sample["__key__"]:',
        'key.rpartition("/")[2] != sample["__key__"].rpartition("/")[2]:',
        "formats/test_tar_samples.py",
    ),
    Mutant(
        "parquet-accepts-short-row-group",
        "formats/parquet_rows.py",
        "if first != end:",
        "if first > end:",
        "formats/test_parquet_rows.py",
    ),
    Mutant(
        "compression-accepts-truncation",
        "formats/compression.py",
        'raise damaged(name, f"it ends in the middle of its {kind} data")',
        "return 0",
        "formats/test_files.py",
    ),
    Mutant(
        "http-splices-replaced-file",
        "formats/remote.py",
        "((self._size, size), (self._version, version))",
        "((self._size, size),)",
        "formats/test_web.py",
    ),
    Mutant(
        "glob-takes-lost-folder-for-empty",
        "formats/listing.py",
        "_search(names_in, folder + name, rest, is_listed=True)",
        "_search(names_in, folder + name, rest, is_listed=False)",
        "formats/test_stores.py formats/test_web.py",
    ),
    # Images and hazards
    Mutant(
        "images-flip-by-global-generator",
        "images/transforms.py",
        "generator.random() < 0.5",
        "np.random.random() < 0.5",
        "images/test_transforms.py",
    ),
    Mutant(
        "images-flip-upside-down",
        "images/transforms.py",
        "cv2.flip(pixels, 1)",
        "cv2.flip(pixels, 0)",
        "images/test_transforms.py",
    ),
    Mutant(
        "hazards-miss-split-in-batch-sampler",
        "hazards/ranks.py",
        "(dataset|sampler|batch_sampler)",
        "(dataset|sampler)",
        "hazards/test_ranks.py",
    ),
]


class Copy:
    """The package and its tests, in a folder where they can be changed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        for name in ("dataworkers", "tests", "scripts"):
            shutil.copytree(
                ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        shutil.copy(ROOT / "pyproject.toml", folder)
        with (folder / "tests" / "conftest.py").open("a") as conftest:
            conftest.write(NO_SHRINKING)
        compileall.compile_dir(folder / "dataworkers", quiet=1)  # even if imports save no bytecode
        # This comes before an installed package, in the tests' own subprocesses too.
        self._environment = os.environ | {"PYTHONPATH": str(folder)}
        command = [sys.executable, "-P", "-c", "import dataworkers; print(dataworkers.__file__)"]
        imported = subprocess.check_output(command, env=self._environment, text=True).strip()
        if not Path(imported).is_relative_to(folder):
            sys.exit(f"{imported} is imported in place of the copy, so no mutant would be tested")

    @contextlib.contextmanager
    def broken_by(self, mutant: Mutant) -> Iterator[None]:
        path = self._folder / "dataworkers" / mutant.file
        text = path.read_text()
        if text.count(mutant.right) != 1:
            sys.exit(f"{mutant.file} has changed; update the mutant {mutant.name}")
        _rewrite(path, text.replace(mutant.right, mutant.wrong))
        try:
            yield
        finally:
            _rewrite(path, text)

    def run(self, *tests: str) -> tuple[int | None, str | None]:
        """pytest's exit status, or None if it had to be killed, and the first test that failed."""
        options = ["--thorough", "-xv", "--tb=no", f"--timeout={TEST_SECONDS}"]
        command = [sys.executable, "-m", "pytest", *options]
        # Not a pipe, which a worker that outlived its test would keep open.
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            process = subprocess.Popen(
                [*command, *tests],
                cwd=self._folder,
                env=self._environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                status = process.wait(RUN_SECONDS)
            except subprocess.TimeoutExpired:
                status = None
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            output.seek(0)
            failure = re.search(r"^(tests/\S+::.+) (?:FAILED|ERROR)\b", output.read(), re.M)
        return status, failure and failure[1]


def _rewrite(path: Path, text: str) -> None:
    """Python would go on using the old bytecode, if the size and the second were the same."""
    path.write_text(text)
    py_compile.compile(str(path), doraise=True)


def verdict(copy: Copy, mutant: Mutant) -> tuple[bool, str]:
    """Whether it is caught, and by which test or why not."""
    with copy.broken_by(mutant):
        status, test = copy.run(*(f"tests/{name}" for name in mutant.tests.split()))
    if test is None:
        reasons = {0: "no test failed", None: "pytest hung, but no test timed out"}
        return False, reasons.get(status, f"pytest ended with status {status}, but no test failed")
    if copy.run(test) != (0, None):
        return False, f"{test} fails without the mutant too"
    return True, test


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="of mutants, or their beginnings, such as mix")
    names = tuple(parser.parse_args().names) or ("",)
    for name in names:
        if not any(mutant.name.startswith(name) for mutant in MUTANTS):
            known = "\n".join(mutant.name for mutant in MUTANTS)
            parser.error(f"no mutant's name begins with {name!r}; choose from\n{known}")
    chosen = [mutant for mutant in MUTANTS if mutant.name.startswith(names)]
    caught = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Copy(Path(folder).resolve())
        for mutant in chosen:
            began = time.monotonic()
            is_caught, detail = verdict(copy, mutant)
            caught += is_caught
            detail = detail if is_caught else f"NOT CAUGHT: {detail}"
            print(f"{mutant.name} ({time.monotonic() - began:.0f} s): {detail}", flush=True)
    print(f"{caught} of {len(chosen)} caught")
    sys.exit(caught < len(chosen))


if __name__ == "__main__":
    main()
