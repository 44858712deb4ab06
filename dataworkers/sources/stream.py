"""Samples from a generator function, or any other iterable."""

from __future__ import annotations

from functools import partial
from typing import Any

from dataworkers.batching.pad import pads_by_itself
from dataworkers.core.libraries import is_kind_of
from dataworkers.options import Options
from dataworkers.rows.deals import StreamRows
from dataworkers.rows.schedule import RowSchedule, needs_splits
from dataworkers.sources.pipeline import Pipeline, code_for
from dataworkers.streams.stream import Stream

_ADVICE = "A stream is read by one thread at a time, so move the slow part into map."


def stream_pipeline(options: Options, origin: Any) -> Pipeline:
    code, weak = code_for(options, [None])  # Workers never see the stream.
    code.stream, code.keeps_rows = Stream(origin, gives_rows=partial(_gives_rows, options)), True
    schedule = RowSchedule(weak, [StreamRows()], is_plain=not needs_splits(options))
    check = partial(check_shuffle, code.stream)
    return Pipeline(options, code, schedule, advice=_ADVICE, check_more=check)


def check_shuffle(stream: Stream | None, options: Options) -> None:
    if stream is not None and options.shuffle and not options.shuffle_buffer:
        raise ValueError(
            f"the {stream.role} gives the order, so it is shuffled in windows: give their size, "
            "as in shuffle=1000"
        )


def _gives_rows(options: Options, table: Any) -> bool:
    """Whether a table in the stream stands for its rows. The user's code gets tables whole."""
    if options.map is not None:
        return False
    if pads_by_itself(options.collate) or (options.batching and options.collate is None):
        return is_kind_of(type(table), "pyarrow", "RecordBatch")  # any other is one sequence
    return options.batch_size is not None and options.collate is None
