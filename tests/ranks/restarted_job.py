"""Fails in its second epoch, and resumes when torchrun restarts it. Run it on loopback only."""

import json
import os
import sys
from pathlib import Path

import torch.distributed as distributed
import torch.testing._internal.distributed.fake_pg  # noqa: F401

import dataworkers as dw

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
# A gloo group of torch's would dial the first attempt's addresses, which are still in the store.
store, rank, size = next(distributed.rendezvous("env://"))
distributed.init_process_group("fake", store=store, rank=rank, world_size=size)
path = Path(f"{rank}.json")
corpus = dw.Shards([(1, 31), (31, 41)], lambda span: range(*span))
loader = dw.Loader(corpus, 5, shuffle=8, shard="auto", last="even", splits=2, timeout=20)
saved = json.loads(path.read_text()) if attempt else {"rows": []}
if attempt:
    loader.load_state_dict(saved["state"])
while loader.epoch < 2:
    for batch, info in loader.with_info():
        saved["rows"] += batch[info.mask].tolist()
        if not attempt and (info.epoch, info.step) == (1, 2):
            path.write_text(json.dumps(saved | {"state": loader.state_dict()}))
            store.set(f"saved {rank}", "yes")
            store.wait(["saved 0", "saved 1"])
            sys.exit(1)
try:
    list(dw.Loader(range(8), 2, shuffle=True, seed=rank, shard="auto", last="pad"))
    is_refused = False
except ValueError:
    is_refused = True
path.write_text(json.dumps(saved | {"attempts": attempt + 1, "is_refused": is_refused}))
