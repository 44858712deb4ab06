"""How much of what `Pad`, `Buckets` and `Pack` deliver is real, and how long planning takes."""

import time
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import dataworkers as dw


def log_normal(count: int) -> np.ndarray:
    return np.random.default_rng(0).lognormal(4.5, 0.8, count).astype(int).clip(1, 512)


class Ones:
    def __init__(self, lengths: Any) -> None:
        self.lengths = lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> np.ndarray:
        return np.ones(self.lengths[index], np.uint8)


def real_share(lengths: Any, **options: Any) -> str:
    batches = [batch.values for batch in dw.Loader(Ones(lengths), shuffle=True, **options)]
    real = sum(int(values.sum()) for values in batches)
    assert real == sum(lengths)
    return f"{real / sum(values.size for values in batches):.1%}"


def main() -> None:
    paragraphs = [p.strip().encode()[:512] for text in topics.values() for p in text.split("\n\n")]
    sets = {"paragraphs": [len(p) for p in paragraphs if p], "log-normal": log_normal(10_000)}
    print("| | `Pad`, 32 rows | `Buckets`, 4,096 tokens | `Pack`, 8 x 512 |\n|---|---|---|---|")
    for name, lengths in sets.items():
        shares = [
            real_share(lengths, batch_size=32, collate=dw.Pad()),
            real_share(lengths, batching=dw.Buckets(lengths, 4096)),
            real_share(lengths, batching=dw.Pack(8, 512)),
        ]
        print(f"| {len(lengths):,} {name} | {' | '.join(shares)} |")

    lengths = log_normal(10**7)
    began = time.perf_counter()
    dw.Loader(Ones(lengths), batching=dw.Buckets(lengths, 4096), shuffle=True).get()
    print(f"\n10 million lengths to the first batch: {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    main()
