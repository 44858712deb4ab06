"""A character LSTM whose state carries over from window to window, fed by lanes."""

import argparse
import re
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch

import dataworkers as dw

ROWS, STEPS, HIDDEN = 32, 32, 128


def load_corpus() -> np.ndarray:
    paragraphs = (re.sub(r"\s+", " ", p) for text in topics.values() for p in text.split("\n\n"))
    text = "\n".join(dict.fromkeys(paragraphs)).encode("ascii", "replace")
    return np.frombuffer(text, np.uint8).astype(np.int64)


def lanes(corpus: np.ndarray) -> dw.Loader:
    """One long text, cut into a piece for each lane. Pieces overlap by the one target they need."""
    size = -(-(len(corpus) - 1) // ROWS)
    pieces = [corpus[start : start + size + 1] for start in range(0, len(corpus) - 1, size)]
    return dw.Loader(
        pieces, batching=dw.Lanes(ROWS, STEPS), map=lambda s: (s[:-1], s[1:]), batch_axes=1
    )


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(128, 32)
        self.lstm = torch.nn.LSTM(32, HIDDEN)
        self.read = torch.nn.Linear(HIDDEN, 128)
        self.state: Any = [torch.zeros(1, ROWS, HIDDEN)] * 2

    def forward(self, window: dw.Window) -> torch.Tensor:
        """The loss on each real character."""
        chars, targets, mask, reset = map(
            torch.from_numpy, (*window.values, window.mask, window.reset)
        )
        state = tuple(part.detach() * ~reset[:, None] for part in self.state)
        outputs, self.state = self.lstm(self.embed(chars), state)
        return torch.nn.functional.cross_entropy(
            self.read(outputs[mask]), targets[mask], reduction="none"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    torch.manual_seed(0)
    corpus = load_corpus()
    training, held_out = np.split(corpus, [len(corpus) * 9 // 10])
    train, validation = lanes(training), lanes(held_out)
    model = Model()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    counts = 1 + np.bincount(training, minlength=128)
    print(f"unigram baseline: {-np.log(counts[held_out] / counts.sum()).mean():.3f}")
    for epoch in range(parser.parse_args().epochs):
        for window in train:
            optimizer.zero_grad()
            model(window).mean().backward()
            optimizer.step()
        with torch.no_grad():
            loss = torch.cat([model(window) for window in validation]).mean()
        print(f"epoch {epoch}: validation loss {loss:.3f}", flush=True)


if __name__ == "__main__":
    main()
