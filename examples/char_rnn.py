"""Trains a character RNN on Python's own documentation. It needs only NumPy.

Fetcher threads return time-major chunks of uneven size, which are rebatched into the net's queue
op. An ordered validation feed fills the same names under the same coordinator.
"""

import argparse
import os
import re
from pydoc_data.topics import topics

# These matrices are too small to gain from BLAS's threads, which spin while they wait for each
# other and so crawl on a busy machine. BLAS reads its limit when NumPy is first imported.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["MKL_NUM_THREADS"] = "1"
os.environ["VECLIB_MAXIMUM_THREADS"] = "1"

import numpy as np
from numpy.typing import NDArray

import dataworkers as dw

Array = NDArray[np.generic]
STEPS, HIDDEN, BATCH_SIZE, SYMBOLS = 32, 128, 64, 128
NAMES = ["chars", "targets", "lengths"]


def load_paragraphs() -> list[bytes]:
    found = (re.sub(r"\s+", " ", p).strip() for text in topics.values() for p in text.split("\n\n"))
    # Topics repeat some paragraphs, which would leak from training into validation.
    return [p.encode("ascii", "replace") for p in dict.fromkeys(found) if len(p) > 40]


def to_chunk(paragraph: bytes) -> list[Array]:
    """One row for each stretch of the paragraph: [time, rows], [time, rows] and [rows]."""
    codes = np.frombuffer(paragraph, np.uint8)
    count = len(codes) - 1
    rows = -(-count // STEPS)
    chars, targets = np.zeros((2, rows * STEPS), np.int64)
    chars[:count], targets[:count] = codes[:-1], codes[1:]
    lengths = np.minimum(count - STEPS * np.arange(rows), STEPS)
    return [chars.reshape(rows, STEPS).T, targets.reshape(rows, STEPS).T, lengths]


class RNN:
    """One tanh layer, trained by Adam with clipped gradients."""

    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        shapes = [(SYMBOLS, HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, SYMBOLS)]
        self.weights = [rng.normal(0, 0.05, shape).astype(np.float32) for shape in shapes]
        self.weights[0] *= 10
        self.moments = [np.zeros((2, *shape), np.float32) for shape in shapes]
        self.updates = 0

    def forward(self, chars: Array) -> tuple[Array, Array]:
        embed, recur, read = self.weights
        states = np.zeros((STEPS + 1, chars.shape[1], HIDDEN), np.float32)
        for time in range(STEPS):
            states[time + 1] = np.tanh(embed[chars[time]] + states[time] @ recur)
        odds = np.exp(states[1:] @ read)
        return states, odds / odds.sum(-1, keepdims=True)

    def losses(self, chars: Array, targets: Array, lengths: Array) -> Array:
        return real_losses(self.forward(chars)[1], targets, lengths)

    def train(self, chars: Array, targets: Array, lengths: Array) -> float:
        _, recur, read = self.weights
        states, chances = self.forward(chars)
        one_hot = np.eye(SYMBOLS, dtype=np.float32)
        real = np.arange(STEPS)[:, None, None] < lengths[:, None]
        d_logits = (chances - one_hot[targets]) * real / np.float32(lengths.sum())
        d_inputs = d_logits @ read.T
        for time in reversed(range(STEPS)):
            if time + 1 < STEPS:
                d_inputs[time] += d_inputs[time + 1] @ recur.T
            d_inputs[time] *= 1 - states[time + 1] ** 2
        pairs = [(one_hot[chars], d_inputs), (states[:-1], d_inputs), (states[1:], d_logits)]
        self.update([np.tensordot(x, d, ((0, 1), (0, 1))) for x, d in pairs])
        return float(real_losses(chances, targets, lengths).mean())

    def update(self, gradients: list[Array]) -> None:
        self.updates += 1
        norm = sum(float((gradient**2).sum()) for gradient in gradients) ** 0.5
        gradients = [gradient / max(norm, 1.0) for gradient in gradients]
        rate = 0.003 * (1 - 0.99**self.updates) ** 0.5 / (1 - 0.9**self.updates)
        for weight, (mean, square), gradient in zip(
            self.weights, self.moments, gradients, strict=True
        ):
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 - square)
            weight -= rate * mean / (np.sqrt(square) + 1e-8)


def real_losses(chances: Array, targets: Array, lengths: Array) -> Array:
    chosen = np.take_along_axis(chances, targets[..., None], -1)[..., 0]
    return -np.log(chosen[np.arange(STEPS)[:, None] < lengths])


def unigram_loss(train: list[bytes], validation: list[bytes]) -> float:
    counts = 1 + np.bincount(np.frombuffer(b"".join(train), np.uint8), minlength=SYMBOLS)
    targets = np.frombuffer(b"".join(paragraph[1:] for paragraph in validation), np.uint8)
    return float(-np.log(counts[targets] / counts.sum()).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    steps = parser.parse_args().steps

    paragraphs = load_paragraphs()
    held_out = paragraphs[::10]
    training = [paragraph for number, paragraph in enumerate(paragraphs) if number % 10]
    model = RNN()

    def fetch(worker_id: int, batch_size: int) -> list[Array]:
        return to_chunk(training[dw.rng().integers(len(training))])

    train_net = dw.Net("train")
    coordinator = dw.init_data_input_workers(
        train_net, NAMES, fetch, BATCH_SIZE, batch_columns=(1, 1, 0)
    )
    train_net.call(model.train, NAMES, ["loss"])

    chunks = dw.Chunks(lambda index: to_chunk(held_out[index]), len(held_out))
    validation = coordinator.add(
        dw.Loader(chunks, BATCH_SIZE, batch_axes=(1, 1, 0), name="validation")
    )
    validation_net = dw.Net("validation")
    validation_net.dequeue(validation, NAMES)
    validation_net.call(model.losses, NAMES, ["losses"])

    workspace = dw.Workspace()

    def validate() -> float:
        losses = []
        validation.set_epoch(0)
        try:
            while True:
                workspace.run(validation_net)
                losses.append(workspace["losses"])
        except dw.EndOfData:
            return float(np.concatenate(losses).mean())

    print(f"unigram baseline: {unigram_loss(training, held_out):.3f} nats per character")
    with coordinator:
        for step in range(1, steps + 1):
            workspace.run(train_net)
            if step % 100 == 0 or step == steps:
                losses = f"train loss {workspace['loss']:.3f}, validation loss {validate():.3f}"
                print(f"step {step:4}: {losses}", flush=True)
        for stats in coordinator.stats().values():
            print(stats)


if __name__ == "__main__":
    main()
