"""In a worker process, tells whether a task did what it would have done in the loop's thread."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType

from dataworkers.core.functions import CACHED_FUNCTION
from dataworkers.environment.generators import global_generators, marks_of
from dataworkers.environment.seeding import WorkerSeeder
from dataworkers.hazards.changes import ChangeWatch, files_in, position_in
from dataworkers.hazards.reach import Reach
from dataworkers.work.user_code import UserCode


class Guard:
    """Watches the user's objects for changes that a task makes.

    A worker has copies of the user's objects, so whatever a task leaves in them is lost.
    """

    def __init__(self, code: UserCode, reach: Reach, seeder: WorkerSeeder) -> None:
        self._code, self._seeder = code, seeder
        self._is_first = True
        self._sought: set[str] = set()  # files in which a task finds its own place
        self._adopt(reach)
        self._positions = {path: position_in(file) for path, file in self._files.items()}
        self._memos = {
            part.path: (part.value, part.value.cache_info().misses)
            for part in reach.parts
            if part.is_users and type(part.value) is CACHED_FUNCTION
        }

    def _adopt(self, reach: Reach) -> None:
        self._watch, self._files = ChangeWatch(reach, in_worker=True), files_in(reach)

    def change(self) -> str | None:
        """The path to something that has changed."""
        return self._watch.change()

    def hidden_change(self, run_again: Callable[[], bool]) -> str | None:
        """Return the path to a change that a watch cannot see.

        `run_again` repeats the last task, and says whether that ended.
        """
        return self._new_generator() or self._moved_file(run_again) or self._kept_draw(run_again)

    def _new_generator(self) -> str | None:
        """Find a generator that was made on first use, and so would be alike in every worker."""
        if not self._is_first and not self._watch.found_handle:
            return None
        seeding, reach = self._code.seeding, Reach(self._code.parts)
        self._is_first, known = False, set(map(id, seeding.held))
        if self._watch.found_handle:
            self._adopt(reach)
        seeding.hold(reach.values)
        new = set(map(id, seeding.held)) - known
        return next((part.path for part in reach.parts if id(part.value) in new), None)

    def _moved_file(self, run_again: Callable[[], bool]) -> str | None:
        """Find a file in which tasks read on from each other.

        A task that seeks ends at the same place each time, and one that reads on does not.
        """
        for path, file in self._files.items():
            if path in self._sought or (after := position_in(file)) == self._positions.get(path):
                continue
            if file.closed or not file.readable():
                return path
            if run_again():
                if position_in(file) != after:
                    return f"the position in {path}"
                self._sought.add(path)
        return None

    def _kept_draw(self, run_again: Callable[[], bool]) -> str | None:
        """Find a function that draws under `lru_cache`, whose results would differ by worker."""
        for path, (memo, misses) in list(self._memos.items()):
            if self._seeder.may_draw and memo.cache_info().misses != misses:
                del self._memos[path]
                memo.cache_clear()
                if self._draws_in(getattr(memo.__wrapped__, "__code__", None), run_again):
                    return f"the cache of {path}, which keeps a random draw"
        return None

    def _draws_in(self, code: object, action: Callable[[], object]) -> bool:
        """Whether a generator moves in the first call that `action` makes of this code."""
        generators, states = [*global_generators(), *self._code.seeding.held], []

        def note(frame: FrameType, event: str, _: object) -> None:
            if frame.f_code is code and event in ("call", "return"):
                states.append(marks_of(generators))
                sys.setprofile(None if event == "return" else note)

        sys.setprofile(note)
        action()
        sys.setprofile(None)
        return len(set(states)) > 1
