"""The row groups of a Parquet file as chunks: shuffled, and cut into even batches."""

import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import dataworkers as dw


def read(index: int) -> dict[str, np.ndarray]:
    table = file.read_row_group(index, use_threads=False)
    return {name: table[name].to_numpy() for name in table.column_names}


with tempfile.TemporaryDirectory() as folder:
    path = f"{folder}/rows.parquet"
    pq.write_table(pa.table({"id": range(1000), "x": np.ones(1000)}), path, row_group_size=90)

    with pq.ParquetFile(path) as file:
        groups = dw.Chunks(read, file.num_row_groups, copy=False)
        ids = np.stack([batch["id"] for batch in dw.Loader(groups, 100, shuffle=300)])
    print(f"{ids.shape}: {len(np.unique(ids))} different rows")
