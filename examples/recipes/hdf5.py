"""An HDF5 file with a handle for each worker. h5py reads under one lock, so they are processes."""

import tempfile

import h5py
import numpy as np

import dataworkers as dw

with tempfile.TemporaryDirectory() as folder:
    path = f"{folder}/rows.h5"
    with h5py.File(path, "w") as file:
        file["x"] = np.arange(3000).reshape(1000, 3)

    with dw.Loader(
        range(1000),
        100,
        map=lambda index: dw.context().resource["x"][index],
        worker_context=lambda _: h5py.File(path),
        shuffle=True,
        backend="process",
        workers=2,
    ) as loader:
        rows = np.stack(list(loader))
    print(f"{rows.shape}: {len(np.unique(rows[..., 0]))} different rows")
