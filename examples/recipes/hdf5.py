"""A dataset in an HDF5 file. h5py reads under one lock, but each worker process has its own."""

import tempfile

import h5py
import numpy as np

import dataworkers as dw

with tempfile.TemporaryDirectory() as folder:
    path = f"{folder}/rows.h5"
    with h5py.File(path, "w") as file:
        file["x"] = np.arange(3000).reshape(1000, 3)

    with h5py.File(path) as file:
        rows = np.stack(list(dw.Loader(file["x"], 100, shuffle=True)))
    print(f"{rows.shape}: {len(np.unique(rows[..., 0]))} different rows")
