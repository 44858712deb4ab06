"""In a worker process, tells whether a task did what it would have done in the loop's thread."""

from __future__ import annotations

from collections.abc import Callable

from dataworkers.hazards.changes import ChangeWatch, files_in, position_in
from dataworkers.hazards.reach import Reach
from dataworkers.work.user_code import UserCode


class Guard:
    """A worker has copies of the user's objects, so whatever a task leaves in them is lost."""

    def __init__(self, code: UserCode, reach: Reach) -> None:
        self._code = code
        self._is_first = True
        self._sought: set[str] = set()  # files in which a task finds its own place
        self._adopt(reach)
        self._positions = {path: position_in(file) for path, file in self._files.items()}

    def _adopt(self, reach: Reach) -> None:
        self._watch, self._files = ChangeWatch(reach, in_worker=True), files_in(reach)

    def has_changed(self) -> bool:
        """For the middle of a task."""
        return self._watch.change() is not None

    def change(self, run_again: Callable[[], bool]) -> str | None:
        """The path to what the last task changed. `run_again` says whether it got to its end."""
        return self._watch.change() or self._new_generator() or self._moved_file(run_again)

    def _new_generator(self) -> str | None:
        """One that is made on first use would be made alike in every worker."""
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
        """A task that seeks ends at the same place each time, and one that reads on does not."""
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
