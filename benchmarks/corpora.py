"""Reading and tokenising a corpus, beside a bare loop and other streaming loaders."""

from __future__ import annotations

import argparse
import gc
import gzip
import importlib.util
import json
import os
import statistics
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import corpus_files
import numpy as np
from measure import call_apart, preload

import dataworkers as dw

ROWS, WORKERS = 64, 2
Way = Callable[[Path], int]  # it runs one epoch, and counts the documents or tokens


def files(folder: Path, kind: str) -> list[str]:
    return sorted(str(path) for path in (folder / kind).glob("[0-9]*"))


# Reading alone


def bare_records(kind: str, file: str) -> Iterator[Any]:
    if kind == "parquet":
        import pyarrow.parquet

        for batch in pyarrow.parquet.ParquetFile(file).iter_batches():
            yield from batch.to_pylist()
    elif kind == "tar":
        with tarfile.open(file, "r|") as archive:
            for member in archive:
                yield {"__key__": member.name, "txt": archive.extractfile(member).read()}
    else:
        with (gzip.open if kind == "gzip" else open)(file, "rb") as lines:
            yield from map(json.loads, lines)


def bare_loop(kind: str, folder: Path) -> int:
    return sum(1 for file in files(folder, kind) for _ in bare_records(kind, file))


def our_reading(kind: str, folder: Path, **options: Any) -> int:
    read = getattr(dw.formats, kind, dw.formats.jsonl)
    loader = dw.Loader(dw.Shards(files(folder, kind), read), ROWS, **options)
    return sum(len(next(iter(batch.values()))) for batch in loader)


def reading_ways(kind: str) -> dict[str, Way]:
    return {
        "bare loop": partial(bare_loop, kind),
        "dataworkers, defaults": partial(our_reading, kind),
        "dataworkers, workers=0": partial(our_reading, kind, workers=0),
        "dataworkers, shuffle=10_000": partial(our_reading, kind, shuffle=10_000),
    }


# Tokenising. Each loader is given the tokenizer's quickest call, on 64 documents at a time.


@cache
def tokenizer(folder: Path) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def encode(folder: Path, texts: list[str]) -> np.ndarray:
    encodings = tokenizer(folder).encode_batch_fast(texts)
    return np.concatenate([np.array(encoding.ids, np.int32) for encoding in encodings])


def encode_records(folder: Path, records: list[Any]) -> np.ndarray:
    return encode(folder, [record["text"] for record in records])


def encode_each(folder: Path, records: list[Any]) -> list[np.ndarray]:
    encodings = tokenizer(folder).encode_batch_fast([record["text"] for record in records])
    return [np.array(encoding.ids, np.int32) for encoding in encodings]


def encode_columns(folder: Path, columns: Any) -> np.ndarray:
    return encode(folder, columns["text"])


def encode_members(folder: Path, samples: list[Any]) -> np.ndarray:
    return encode(folder, [sample["txt"].decode() for sample in samples])


def count(batches: Iterable[Any]) -> int:
    return sum(map(len, batches))


def one_thread(folder: Path) -> int:
    shards = [list(bare_records("plain", file)) for file in files(folder, "plain")]
    batches = (shard[at : at + ROWS] for shard in shards for at in range(0, len(shard), ROWS))
    return count(encode_records(folder, batch) for batch in batches)


def ours(backend: str, folder: Path) -> int:
    loader = dw.Loader(
        dw.Shards(files(folder, "plain"), dw.formats.jsonl),
        map=dw.batched(partial(encode_each, folder)),
        batching=dw.Pack(8, 2048, too_long="split"),
        shuffle=10_000,
        backend=backend,
    )
    return sum(np.count_nonzero(batch.segments) for batch in loader)


def hugging_face(folder: Path) -> int:
    import datasets
    from torch.utils.data import DataLoader

    stream = datasets.load_dataset(
        "json", data_files=files(folder, "plain"), split="train", streaming=True
    ).batch(ROWS)
    collate = partial(encode_columns, folder)
    return count(DataLoader(stream, None, num_workers=WORKERS, collate_fn=collate))


def web_dataset(folder: Path) -> int:
    import webdataset
    from torch.utils.data import DataLoader

    stream = webdataset.WebDataset(files(folder, "tar"), shardshuffle=False)
    collate = partial(encode_members, folder)
    return count(DataLoader(stream, ROWS, num_workers=WORKERS, collate_fn=collate))


def encode_for_zephon(folder: Path, batch: Any) -> Any:
    encodings = tokenizer(folder).encode_batch_fast([r.payload["text"] for r in batch.records])
    for record, encoding in zip(batch.records, encodings, strict=True):
        record.payload = {"ids": np.array(encoding.ids, np.int32)}
    return batch


def with_zephon(runner: str, folder: Path) -> int:
    import multiprocessing

    import zephon

    dataset = zephon.Dataset.from_path("text", str(folder / "plain"))
    work = zephon.StaticMixtureWorkSource([dataset], {"text": 1.0}, 1000, shuffle_shards=False)
    pipeline = (
        zephon.Pipeline(work)
        .batch(ROWS, drop_last=False)
        .map_batch(partial(encode_for_zephon, folder), parallelism=WORKERS)
        .options(runner=runner, mp_context=multiprocessing.get_context("fork"))
    )
    return sum(len(record.payload["ids"]) for batch in pipeline for record in batch.records)


def tokenising_ways(folder: Path) -> dict[str, Way]:
    ways: dict[str, Way] = {
        "bare loop, one thread": one_thread,
        "dataworkers, also shuffled and packed": partial(ours, "auto"),
        "the same on threads": partial(ours, "thread"),
        "Hugging Face streaming, under torch's loader": hugging_face,
        "WebDataset (tar), under torch's loader": web_dataset,
    }
    if importlib.util.find_spec("zephon"):
        from zephon.build_index import build_index

        build_index("jsonl", folder / "plain", progress=False)
        ways["Zephon, threads, with its index"] = partial(with_zephon, "threads")
        ways["Zephon, processes, with its index"] = partial(with_zephon, "process")
    return ways


def timed(way: Way, folder: Path, epochs: int) -> tuple[float, int]:
    gc.freeze()
    tokenizer(folder)
    if epochs > 1:
        way(folder)
    began = time.perf_counter()
    counts = {way(folder) for _ in range(epochs)}
    (found,) = counts
    return (time.perf_counter() - began) / epochs, found


def compare(title: str, ways: dict[str, Way], folder: Path, rounds: int, epochs: int) -> None:
    runs: dict[str, list[tuple[float, int]]] = {name: [] for name in ways}
    for _ in range(rounds):
        for name, way in ways.items():
            runs[name].append(call_apart(timed, way, folder, epochs))
    assert len({found for own in runs.values() for _, found in own}) == 1, runs
    print(f"\n| {title} | documents/s | of the bare loop |\n|---|---|---|")
    bare = next(iter(runs.values()))
    for name, own in runs.items():
        rate = corpus_files.DOCUMENTS / statistics.median(seconds for seconds, _ in own)
        ratio = statistics.median(b[0] / run[0] for b, run in zip(bare, own, strict=True))
        print(f"| {name} | {rate:,.0f} | {ratio:.2f}x |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["reading", "tokenising"])
    arguments = parser.parse_args()
    os.environ.update(TOKENIZERS_PARALLELISM="false", HF_HUB_OFFLINE="1")
    preload(["dataworkers", "torch", "datasets", "webdataset", "pyarrow.parquet", "zephon"])
    with tempfile.TemporaryDirectory() as name:
        corpus_files.write(folder := Path(name))
        if arguments.only != "tokenising":
            for kind in ("plain", "gzip", "parquet", "tar"):
                compare(f"reading {kind}", reading_ways(kind), folder, arguments.rounds, 4)
        if arguments.only != "reading":
            compare("tokenising", tokenising_ways(folder), folder, arguments.rounds, 1)


if __name__ == "__main__":
    main()
