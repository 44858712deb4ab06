"""The user's functions, and the steps that every kind of job shares."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from dataworkers.assembly import nest
from dataworkers.assembly.chunk import Layout
from dataworkers.assembly.copies import copy_for_map, snapshot
from dataworkers.assembly.memory import Recycler
from dataworkers.assembly.samples import stack_samples
from dataworkers.assembly.stacker import Stacker
from dataworkers.batching.buckets import Bucketing, Buckets
from dataworkers.batching.pad import pads_by_itself
from dataworkers.core.results import Abandoned, Failure
from dataworkers.core.scope import Scope, Stage
from dataworkers.environment.settings import Settings
from dataworkers.errors import BatchError
from dataworkers.hazards.alerts import Alerts
from dataworkers.hazards.reuse import ReuseWatch
from dataworkers.options import Options
from dataworkers.sources.iteration import Stream
from dataworkers.sources.kinds import Arrays, Chunks, Fetcher, Indexed

_FETCH, _MAP, _COLLATE = Stage.FETCH, Stage.MAP, Stage.COLLATE


class Recipe:
    """Everything that a job needs besides its own arguments. It is the same in every epoch."""

    def __init__(self, options: Options) -> None:
        # A stream is read by its plan; jobs get its items.
        self.source: Any = None if isinstance(options.source, Stream) else options.source
        self.worker_context = options.worker_context
        self.map = options.map
        self.collate = options.collate
        self.bucketing = None
        if isinstance(options.batching, Buckets):
            self.bucketing = Bucketing(options.batching, options.collate, options.shuffle)
        self.stacks = options.collate is None and self.bucketing is None
        self.weaves = options.weaves
        self.transform = options.transform
        self.axes = options.batch_axes
        self.max_skips = options.max_skips
        self.gathers = (
            isinstance(self.source, Indexed)
            and type(self.source.dataset) is Arrays
            and self.source.dataset._gathers
            and self.map is None
            and self.stacks
        )
        # Even if the source never changes a chunk, a transform that works in place would.
        self.copies_chunks = isinstance(source := options.source, (Chunks, Fetcher)) and (
            source.copy or self.transform is not None
        )
        self.name = options.name
        self.settings: Settings | None = None  # of the consumer, if there are workers
        self.mover = options.mover
        self._forget()

    def _forget(self) -> None:
        self.memory = Recycler()
        self.alerts = Alerts(self.name)
        self.reuse = ReuseWatch(self.alerts)
        # Only guesses that save checks, so workers may overwrite each other's.
        self.likely_layout: Layout | None = None
        self._likely_stacker: Stacker | None = None

    def __getstate__(self) -> dict[str, Any]:
        local = (
            "memory",
            "likely_layout",
            "_likely_stacker",
            "mover",
            "settings",
            "alerts",
            "reuse",
        )
        return {name: value for name, value in vars(self).items() if name not in local}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, mover=None, settings=None)
        self._forget()

    def stacked(self, scope: Scope) -> tuple[Any, int]:
        """The batch of the items of `scope`, and its bytes."""
        samples = self._samples(scope)
        first, stacker = next(samples), self._likely_stacker
        made = stacker.stack(first, samples, scope.indices, self.memory) if stacker else None
        if made is None:
            stacker = self._likely_stacker = Stacker(first, self.axes)
            made = stacker.stack(first, samples, scope.indices, self.memory)
            assert made is not None
        return made

    def _samples(self, scope: Scope) -> Iterator[Any]:
        """Each item of `scope`, fetched and mapped. It is only valid until the next is drawn."""
        fetched = self._fetch_together(scope)
        dataset, mapper, seeder = self.source.dataset, self.map, scope.seeder
        plain = mapper is None and seeder is None and not scope.samples_to_show and fetched is None
        for scope.row, index in enumerate(scope.indices):  # noqa: B020
            if scope.abandoned:
                raise Abandoned
            if plain:
                yield dataset[index]
                continue
            if seeder is not None:
                seeder.seed(scope, True)
            sample = self.mapped(scope, dataset[index] if fetched is None else fetched[scope.row])
            scope.stage = _FETCH
            yield sample
        scope.stage = _COLLATE

    def mapped(self, scope: Scope, item: Any, private: bool = False) -> Any:
        """What `map` makes of an item. Unless that is `private`, it is still the source's."""
        if scope.samples_to_show and not private:
            self.reuse.look(item, scope)
        if self.map is None:
            return item
        scope.stage = _MAP
        item = self.map(item if private else copy_for_map(item))
        if scope.samples_to_show:
            self.reuse.look(item, scope, from_source=False)
        return item

    def attempts(
        self,
        scope: Scope,
        whole_batch: bool,
        given: Sequence[Any] | None = None,
        wanted: Sequence[bool] | None = None,
    ) -> list[Any]:
        """A private copy of each `wanted` item of `scope`, mapped, or else its `Failure`.

        The list stops short after more failures than could be skipped.
        """
        fetched = given
        if given is None and whole_batch:
            try:
                fetched = self._fetch_together(scope)
            except Exception:
                if not self.max_skips:
                    raise
                # Fetch one by one, to find the items that are to blame.
        results: list[Any] = []
        failures = 0
        for scope.row, index in enumerate(scope.indices):  # noqa: B020
            if scope.abandoned and given is None:
                raise Abandoned
            if wanted is not None and not wanted[scope.row]:
                results.append(None)
                continue
            try:
                scope.stage = _FETCH
                scope.check_fatal()
                if scope.seeder is not None:
                    scope.seeder.seed(scope, given is None)
                sample = self.source.dataset[index] if fetched is None else fetched[scope.row]
                results.append(snapshot(self.mapped(scope, sample, private=given is not None)))
            except Exception as error:
                results.append(Failure.caught(error, scope.describe()))
                failures += 1
                if failures > self.max_skips:
                    break
        return results

    def _fetch_together(self, scope: Scope) -> Sequence[Any] | None:
        if self.source.getitems is None:
            return None
        scope.stage = Stage.GETITEMS
        scope.check_fatal()
        if scope.seeder is not None:
            scope.seeder.seed(scope, True)
        samples = self.source.getitems(list(scope.indices))
        if not isinstance(samples, (list, tuple)) and not nest.is_array(samples):
            found = f"a {type(samples).__name__}"
        elif len(samples) != len(scope.indices):
            found = f"{len(samples)} samples"
        else:
            scope.stage = _FETCH
            return samples  # type: ignore[no-any-return]
        raise BatchError(
            f"__getitems__ returned {found} for {len(scope.indices)} indices; return a list with "
            "one sample for each"
        )

    def collated(self, scope: Scope, samples: list[Any]) -> Any:
        """One batch of private samples, whose indices `scope` holds."""
        scope.stage = Stage.COLLATE
        if scope.seeder is not None and self.collate is not None:
            scope.seeder.seed(scope, False)
        if self.bucketing is not None:
            return self.bucketing.join(samples, scope.indices, self.axes)
        if pads_by_itself(self.collate):
            return self.collate._join(samples, scope.indices, self.axes)
        if self.collate is not None:
            return self.collate(samples)
        return stack_samples(samples, scope.indices, self.axes)

    def transformed(self, scope: Scope, batch: Any) -> Any:
        if self.transform is None:
            return batch
        scope.stage = Stage.TRANSFORM
        if scope.seeder is not None:
            scope.seeder.seed(scope, False)
        return self.transform(batch)
