"""Writes tables in each format, and reads them through loaders."""

import contextlib
import json
from unittest import mock

from support import optional, through_json

import dataworkers as dw
from dataworkers.formats import lines
from dataworkers.sources import shard_deal

pa, pq, csv = optional("pyarrow"), optional("pyarrow.parquet"), optional("pyarrow.csv")


def write(path, table, group=50):
    table = pa.table(table)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=group)
    elif path.suffix in (".arrow", ".arrows"):
        new = pa.ipc.new_file if path.suffix == ".arrow" else pa.ipc.new_stream
        with new(path, table.schema) as file:
            file.write_table(table, group)
    elif path.suffix == ".csv":
        csv.write_csv(table, path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(table.to_pylist()))
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
    return path


@contextlib.contextmanager
def small_sections(nbytes=128):
    """Make files of a few thousand bytes count as large."""
    with (
        mock.patch.object(lines, "SECTION_BYTES", nbytes),
        mock.patch.object(shard_deal, "SPAN_BYTES", nbytes),
    ):
        yield


def loader_of(shards, size=16, rank=0, world=1, **options):
    options = {"workers": 0, "last": "keep", "shard": (rank, world), **options}
    return dw.Loader(shards, size, **options)


def numbers(batches):
    return [n for batch in batches for n in batch["n"].tolist()]


def state_of(loader):
    return through_json(loader.state_dict())


def resumed(loader, state):
    loader.load_state_dict(state)
    return loader
