"""A bidirectional GRU learns to put back the spaces in Python's documentation, from buckets."""

import argparse
import re
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pack_padded_sequence

import dataworkers as dw


def load_sentences() -> list[dict[str, Any]]:
    """Each sentence's characters without the spaces, and which of them end a word."""
    text = re.sub(r"\s+", " ", " ".join(topics.values())).encode("ascii", "replace")
    samples = []
    for sentence in dict.fromkeys(text.split(b". ")):
        codes = np.frombuffer(sentence[:200] + b". ", np.uint8).astype(np.int64)
        letters = np.flatnonzero(codes != ord(" "))
        samples.append(
            {"chars": codes[letters], "ends": np.float32(codes[letters + 1] == ord(" "))}
        )
    return samples


class Tagger(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(128, 32)
        self.gru = torch.nn.GRU(32, 48, bidirectional=True)
        self.read = torch.nn.Linear(96, 1)

    def forward(self, batch: dict[str, dw.Padded]) -> tuple[torch.Tensor, torch.Tensor]:
        """A score and a target for each real character."""

        def packed(values: torch.Tensor) -> Any:
            return pack_padded_sequence(values, batch["chars"].lengths, enforce_sorted=False)

        states, _ = self.gru(packed(self.embed(torch.from_numpy(batch["chars"].values))))
        return self.read(states.data)[:, 0], packed(torch.from_numpy(batch["ends"].values)).data


def bucketed(samples: list[dict[str, Any]], shuffle: bool) -> dw.Loader:
    buckets = dw.Buckets([len(sample["chars"]) for sample in samples], max_tokens=4096)
    return dw.Loader(samples, batching=buckets, batch_axes=1, shuffle=shuffle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    torch.manual_seed(0)
    samples = load_sentences()
    train = bucketed([sample for n, sample in enumerate(samples) if n % 10], shuffle=True)
    validation = bucketed(samples[::10], shuffle=False)
    model = Tagger()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)

    share = np.concatenate([sample["ends"] for sample in samples[::10]]).mean()
    print(f"baseline, no spaces at all: error rate {share:.3f}")
    for epoch in range(parser.parse_args().epochs):
        for batch in train:
            optimizer.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(*model(batch)).backward()
            optimizer.step()
        with torch.no_grad():
            wrong = torch.cat([(scores > 0) != ends for scores, ends in map(model, validation)])
        print(f"epoch {epoch}: validation error rate {wrong.float().mean():.3f}", flush=True)


if __name__ == "__main__":
    main()
