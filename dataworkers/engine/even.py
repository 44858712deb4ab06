"""`last="even"`: ranks that have run out get filler, until all of them have."""

from __future__ import annotations

from dataworkers.core.results import Batch
from dataworkers.engine.consumer import Consumer
from dataworkers.engine.controller import Controller
from dataworkers.engine.records import EpochRun
from dataworkers.environment.group import check_group, on_any_rank


def consumer_for(controller: Controller) -> Consumer:
    """Where rows are known beforehand, the ranks' steps are equal without asking."""
    must_agree = controller.options.even and controller.source.is_elastic
    return EvenConsumer(controller) if must_agree else Consumer(controller)


class EvenConsumer(Consumer):
    """Its source gives filler without end. At each step the ranks ask whether any has real rows.

    That is on the consumer's thread, so that it keeps its order among the model's own collectives.
    """

    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        check_group(controller.options.world_size)

    def read(self, loop: EpochRun | None, timeout: float | None = None) -> Batch | None:
        run = loop or self.controller.epochs.current
        has_ended, batch = run.ended, super().read(loop, timeout)
        if has_ended or on_any_rank(batch is not None and batch.rows > 0) or batch is None:
            return batch
        self.controller.scheduler.end_instead(run)
        self.controller.free_finished_epoch()
        return None
