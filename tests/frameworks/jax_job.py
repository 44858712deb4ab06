"""Two JAX processes, of two devices each, load one sharded array. Run it on loopback only."""

import os
import subprocess
import sys

if len(sys.argv) == 1:
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank)]) for rank in range(2)]
    try:
        sys.exit(max(abs(rank.wait(90)) for rank in ranks))
    finally:
        for rank in ranks:
            rank.kill()

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import dataworkers as dw

jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    "127.0.0.1:29400", 2, int(sys.argv[1]), cluster_detection_method="deactivate"
)
os.environ |= {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}  # JAX's own group comes first
mesh = Mesh(np.array(jax.devices()), ("data",))
split, copied = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (["data"], []))


def make(batch_size=4, last="drop", device=split, shard="auto"):
    data = np.arange(18, dtype=np.int32)
    return dw.Loader(data, batch_size, shard=shard, last=last, device=device, workers=3)


def own_rows(batch):
    return [row for part in batch.addressable_shards for row in part.data.tolist()]


with pytest.raises(ValueError, match='pass last="pad" or "drop"'):
    make(last="keep")
with pytest.raises(ValueError, match=r"6 rows in all.*among 4 devices"):
    make(batch_size=3)
with pytest.raises(dw.BatchError, match="does not split"):
    make(device=copied).get()
batches = list(make())
assert list(map(own_rows, make(8, shard=(0, 1)))) == list(map(own_rows, batches))
sys.stdout.write(f"rank {jax.process_index()}: {batches[0].shape} {list(map(own_rows, batches))}\n")
