"""`last="even"`: ranks that have run out get filler, until all of them have."""

from __future__ import annotations

from dataworkers.core.results import Batch
from dataworkers.engine.controller import Controller
from dataworkers.engine.records import EpochRun
from dataworkers.environment.group import check_group, on_any_rank
from dataworkers.options import Options
from dataworkers.sources.source import MakeSource


class EvenController(Controller):
    """Its source gives filler without end. At each step the ranks ask whether any has real rows.

    That is on the consumer's thread, so that it keeps its order among the model's own collectives.
    """

    def __init__(self, make_source: MakeSource, options: Options) -> None:
        super().__init__(make_source, options)
        if self.source.is_elastic:
            check_group(options.world_size)

    def read(self, loop: EpochRun | None, timeout: float | None = None) -> Batch | None:
        run = loop or self.epochs.current
        if run.ended or not self.source.is_elastic:  # with known rows, the steps are equal anyway
            return super().read(loop, timeout)
        batch = super().read(loop, timeout)
        if on_any_rank(batch is not None and batch.rows > 0) or batch is None:
            return batch
        self._scheduler.end_instead(run)
        self._free_finished_epoch()
        return None
