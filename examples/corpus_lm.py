"""Trains a small language model on a mix of prose and code, in JSON Lines and Parquet shards.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/corpus_lm.py run

Kill it at any moment, and run it again on up to 12 ranks. It goes on from its last checkpoint,
with no token lost or repeated. It needs the `torch` and `formats` extras.
"""

import argparse
import gzip
import inspect
import json
import os
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist

import dataworkers as dw

SPLITS = 12  # the most ranks that a run can grow to; each source has as many shards
ROWS, LENGTH, WIDTH = 12, 64, 64
IGNORE = -100


def write_corpus(folder: Path) -> None:
    """Paragraphs of Python's manual and of its library, with some of the first held out."""
    prose = "\n\n".join(topics.values()).split("\n\n")
    code = "".join(map(inspect.getsource, (argparse, gzip, inspect, os))).split("\n\n")
    prose, held_out = prose[:-100], prose[-100:]
    for name, texts, shards in (("prose", prose, SPLITS), ("held-out", held_out, 4)):
        for shard in range(shards):
            with gzip.open(folder / f"{name}-{shard:02}.jsonl.gz", "wt") as file:
                file.writelines(json.dumps({"text": text}) + "\n" for text in texts[shard::shards])
    for shard in range(SPLITS):
        pq.write_table(pa.table({"text": code[shard::SPLITS]}), folder / f"code-{shard:02}.parquet")


def tokenise(document: dict[str, str]) -> Iterator[dict[str, Any]]:
    tokens = np.frombuffer(document["text"].encode(), np.uint8).astype(np.int64)
    if len(tokens) >= 20:  # yielding nothing leaves the document out
        yield {"inputs": tokens[:-1], "targets": tokens[1:]}


def packed(source: Any, **options: Any) -> dw.Loader[Any]:
    pack = dw.Pack(ROWS, LENGTH, too_long="split", value={"targets": IGNORE})
    return dw.Loader(source, map=tokenise, batching=pack, splits=SPLITS, **options)


def training_loader(folder: Path, shard: Any = "auto") -> dw.Loader[Any]:
    sources = {
        "prose": dw.Shards(f"{folder}/prose-*.jsonl.gz", dw.formats.jsonl),
        "code": dw.Shards(f"{folder}/code-*.parquet", dw.formats.parquet),
    }
    mix = dw.Mix(sources, {"prose": 0.7, "code": 0.3}, by="tokens", until="never")
    return packed(mix, shuffle=500, shard=shard)


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.token = torch.nn.Embedding(256, WIDTH)
        self.position = torch.nn.Embedding(LENGTH, WIDTH)
        self.layer = torch.nn.TransformerEncoderLayer(WIDTH, 1, 4 * WIDTH, 0, batch_first=True)
        self.head = torch.nn.Linear(WIDTH, 256)

    def forward(self, batch: dw.Packed) -> torch.Tensor:
        """The loss, summed over the tokens. Each sees the earlier ones of its own segment."""
        inputs, targets = (torch.from_numpy(batch.values[name]) for name in ("inputs", "targets"))
        segments, positions = torch.from_numpy(batch.segments), torch.from_numpy(batch.positions)
        visible = (segments[:, :, None] == segments[:, None, :]).tril()
        hidden = self.layer(self.token(inputs) + self.position(positions), ~visible)
        return torch.nn.functional.cross_entropy(
            self.head(hidden).transpose(1, 2), targets, ignore_index=IGNORE, reduction="sum"
        )


def validate(model: Model, folder: Path) -> tuple[float, int]:
    """The mean loss and the tokens, over all ranks. A rank that runs out first gets filler."""
    held_out = dw.Shards(f"{folder}/held-out-*.jsonl.gz", dw.formats.jsonl)
    totals = torch.zeros(2, dtype=torch.float64)
    for batch in packed(held_out, shard="auto", last="even"):
        with torch.no_grad():
            sums = torch.tensor([model(batch), np.count_nonzero(batch.segments)])
        dist.all_reduce(sums)  # safe in the loop, as every rank makes the same steps
        totals += sums
    return float(totals[0] / totals[1]), int(totals[1])


def save(path: Path, parts: dict[str, Any], loader: dw.Loader[Any], step: int) -> None:
    """Every rank calls this, as each loader knows only its own splits."""
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, loader.state_dict())
    if dist.get_rank() == 0:
        checkpoint = {name: part.state_dict() for name, part in parts.items()}
        with path.with_suffix(".partial").open("wb") as file:
            torch.save(checkpoint | {"loaders": states, "step": step}, file)
            file.flush()
            os.fsync(file.fileno())
        path.with_suffix(".partial").replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--save-every", type=int, default=50)
    arguments = parser.parse_args()
    folder, path = arguments.folder, arguments.folder / "checkpoint.pt"

    dist.init_process_group("gloo")
    leader = dist.get_rank() == 0
    if leader and not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_corpus(folder)
    dist.barrier()

    model, loader, step = Model(), training_loader(folder), 0
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer}
    if path.exists():
        checkpoint = torch.load(path)
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
        loader.load_state_dict(dw.merge_states(checkpoint["loaders"]))
        step = checkpoint["step"]
    parallel = torch.nn.parallel.DistributedDataParallel(model)

    for batch, info in loader.steps(max(arguments.steps - step, 0), info=True):
        loss = parallel(batch) / batch.segments.size
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step = info.total_step + 1
        if step % arguments.save_every == 0 or step == arguments.steps:
            save(path, parts, loader, step)
            if leader:
                print(f"step {step}: loss {loss:.3f}, saved", flush=True)

    mean, tokens = validate(model, folder)
    if leader:
        print(f"validation loss {mean:.6f} on {tokens} tokens")
    del parallel  # if it outlives the group, torch can hang as it ends gloo's threads
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
