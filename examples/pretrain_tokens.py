"""Trains a bigram model on token files, and looks up the batch behind a spike in its loss.

    python examples/pretrain_tokens.py tokens

It needs no extra.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import dataworkers as dw

VOCABULARY, CONTEXT = 256, 64


def write_tokens(folder: Path, files: int = 8, size: int = 20_000) -> None:
    """Each token is a little above the one before, apart from a stretch of noise in one file."""
    rng = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(files):
        tokens = rng.integers(1, 4, size).cumsum() % VOCABULARY
        if number == 5:
            tokens[2000:2200] = rng.integers(0, VOCABULARY, 200)
        tokens.astype(np.uint16).tofile(folder / f"{number:03}.bin")


class Bigrams:
    """Stands in for your model."""

    def __init__(self) -> None:
        self.counts = np.full((VOCABULARY, VOCABULARY), 0.001)

    def losses(self, batch: Any) -> Any:
        """The mean loss of each row."""
        inputs, targets = batch[:, :-1], batch[:, 1:]
        return -np.log(self.counts[inputs, targets] / self.counts.sum(1)[inputs]).mean(1)

    def learn(self, batch: Any) -> None:
        np.add.at(self.counts, (batch[:, :-1], batch[:, 1:]), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    write_tokens(folder)

    # A window has one token more than the context, as the targets are the inputs moved by one.
    tokens = dw.SlidingWindows(f"{folder}/*.bin", CONTEXT + 1, stride=CONTEXT, dtype="uint16")
    train, validation = dw.split(tokens, [0.95, 0.05], shuffle=False)
    loader, model = dw.Loader(train, 8, shuffle=True), Bigrams()
    losses, sums = [], []
    for batch in loader:
        losses.append(model.losses(batch).mean())
        sums.append(batch.sum())
        model.learn(batch)
    held_out = np.concatenate([model.losses(batch) for batch in dw.Loader(validation, 64)])
    print(f"validation loss {held_out.mean():.2f}")

    step = int(np.diff(losses).argmax()) + 1
    batch, info = loader.peek(step)
    _, file, offset = info.origins[model.losses(batch).argmax()]
    print(f"the loss rose most at step {step}, to {losses[step]:.2f}")
    print(f"the same batch as in training: {batch.sum() == sums[step]}")
    print(f"its worst row: {file} at token {offset}")


if __name__ == "__main__":
    main()
