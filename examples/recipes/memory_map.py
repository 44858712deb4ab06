"""A .npy file that is mapped rather than read, so it may be larger than memory."""

import tempfile

import numpy as np

import dataworkers as dw

with tempfile.TemporaryDirectory() as folder:
    np.save(f"{folder}/rows.npy", np.arange(3000).reshape(1000, 3))

    rows = np.stack(list(dw.Loader(np.load(f"{folder}/rows.npy", "r"), 100, shuffle=True)))
    print(f"{rows.shape}: {len(np.unique(rows[..., 0]))} different rows")
