"""Trains on scikit-learn's digits with DDP. Kill it at any moment, and run it again to resume.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/ddp_digits.py checkpoints

It ends with the same weights as a run that was never interrupted.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from sklearn.datasets import load_digits

import dataworkers as dw

TRAINING_ROWS = 1440


def make_model() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))


def digits(rows: slice) -> dw.Arrays:
    images, labels = load_digits(return_X_y=True)
    return dw.Arrays((images[rows] / 16).astype(np.float32), labels[rows])


def add_noise(sample: tuple[Any, Any]) -> tuple[Any, Any]:
    image, label = sample
    return image + 0.1 * dw.rng().standard_normal(64, np.float32), label


def save_atomically(checkpoint: dict[str, Any], path: Path) -> None:
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def validate(model: torch.nn.Module) -> list[int]:
    """The correct answers and the rows, over all ranks. The mask keeps filler out of both."""
    loader = dw.Loader(digits(slice(TRAINING_ROWS, None)), 32, shard="auto", last="pad")
    counts = torch.zeros(2, dtype=torch.int64)
    for (images, labels), info in loader.with_info():
        correct = model(torch.from_numpy(images)).argmax(1).numpy() == labels
        counts += torch.tensor([correct[info.mask].sum(), info.mask.sum()])
    dist.all_reduce(counts)
    return counts.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    path = arguments.folder / "checkpoint.pt"

    dist.init_process_group("gloo")
    leader = dist.get_rank() == 0
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    loader = dw.Loader(
        digits(slice(TRAINING_ROWS)), 32, map=add_noise, shuffle=True, shard="auto", last="drop"
    )
    # Any rank's loader state serves all ranks, so one file is enough.
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "loader": loader}
    if path.exists():
        for name, state in torch.load(path).items():
            parts[name].load_state_dict(state)
    parallel = torch.nn.parallel.DistributedDataParallel(model)

    while loader.epoch < arguments.epochs:
        for (images, labels), info in loader.with_info():
            logits = parallel(torch.from_numpy(images))
            loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if leader and info.step % 10 == 9:
                save_atomically({name: part.state_dict() for name, part in parts.items()}, path)
                print(f"epoch {info.epoch} step {info.step}: loss {loss:.3f}, saved", flush=True)

    correct, rows = validate(model)
    if leader:
        save_atomically(model.state_dict(), arguments.folder / "weights.pt")
        print(f"validation: {correct} of {rows} correct")
    del parallel  # if it outlives the group, torch can hang as it ends gloo's threads
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
