"""Readers of common kinds of shard, for `dw.Shards(files, read)`.

Each takes a path or a URL, and returns an iterator that closes its file when it is closed or
dropped. A damaged shard is a `ValueError` that names it, and never a short read.
"""

from dataworkers.core.public import claim_public_names
from dataworkers.formats.arrow_rows import arrow
from dataworkers.formats.csv_rows import csv
from dataworkers.formats.json_array import json
from dataworkers.formats.json_lines import jsonl
from dataworkers.formats.parquet_rows import parquet
from dataworkers.formats.tar_samples import tar
from dataworkers.formats.text_lines import text

__all__ = ["arrow", "csv", "json", "jsonl", "parquet", "tar", "text"]

claim_public_names(__name__)
