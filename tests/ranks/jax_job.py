"""Two JAX processes, which meet in JAX's own store. Run it on loopback only."""

import json
import subprocess
import sys
from pathlib import Path

if len(sys.argv) == 1:
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank)]) for rank in range(2)]
    try:
        sys.exit(max(abs(rank.wait(90)) for rank in ranks))
    finally:
        for rank in ranks:
            rank.kill()

import jax

import dataworkers as dw

rank = int(sys.argv[1])
jax.distributed.initialize("127.0.0.1:29400", 2, rank, cluster_detection_method="deactivate")
loader = dw.Loader(dw.Shards([40, 10], range), 10, shard="auto", last="even", splits=2)
seen = {"rows": [int(info.mask.sum()) for _, info in loader.with_info()], "refusal": None}
try:
    list(dw.Loader(range(8), 2, shuffle=True, seed=rank, shard="auto", last="pad"))
except ValueError as error:
    seen["refusal"] = str(error)
Path(f"{rank}.json").write_text(json.dumps(seen))
