"""Measures how long a ResNet-50 waits for its batches, beside torch's loader.

    python benchmarks/gpu_idle.py [--device cpu --batch-size 2 --size 32 --steps 3]

Idle is the share of a step's time beyond that of a step on a batch that is on the device already.
"""

from __future__ import annotations

import argparse
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

import dataworkers as dw
from dataworkers.torch import DataLoader

WARM_STEPS, ROUNDS = 5, 3


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(convolution(inputs, width, 1), nn.ReLU()),
            *(convolution(width, width, 3, stride), nn.ReLU()),
            convolution(width, 4 * width, 1),
        )
        is_same = inputs == 4 * width
        self.skip = nn.Identity() if is_same else convolution(inputs, 4 * width, 1, stride)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(images) + self.skip(images))


def resnet_50() -> nn.Module:
    layers, inputs = [convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width, 2 if not block and width > 64 else 1))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


class Crops:
    """Crops of one image, as floats. They are cheap to make, so what counts is their way over."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.image = np.random.default_rng(0).integers(
            256, size=(3, size + 32, size + 32), dtype="B"
        )

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> tuple[Any, int]:
        top, left = index % 32, index // 32 % 32
        crop = self.image[:, top : top + self.size, left : left + self.size]
        return crop / np.float32(255), index % 1000


def trainer(device: torch.device) -> Callable[[Any], torch.Tensor]:
    model = resnet_50().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)

    def step(batch: Any) -> torch.Tensor:
        images, labels = (field.to(device, non_blocking=True) for field in batch)
        with torch.autocast(device.type, enabled=device.type == "cuda"):
            loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return step


def seconds_a_step(step: Callable[[Any], torch.Tensor], loader: Iterable[Any], count: int) -> float:
    batches = iter(loader)
    for steps in (WARM_STEPS, count):
        start = time.perf_counter()
        for _ in range(steps):
            loss = step(next(batches))
        loss.item()  # This waits for the device.
    return (time.perf_counter() - start) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    defaults = {"batch-size": 128, "size": 224, "steps": 100, "workers": min(os.cpu_count(), 8)}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    device, arguments = given.device, (Crops(given.size), given.batch_size)
    options = {"num_workers": given.workers, "pin_memory": device.type == "cuda"}
    step, resident = trainer(device), dw.Loader(*arguments, workers=0, device=device).get()
    loaders = {
        "no loader": lambda: itertools.repeat(resident),
        "torch's DataLoader": lambda: torch.utils.data.DataLoader(*arguments, **options),
        "the drop-in": lambda: DataLoader(*arguments, **options),
        "dw.Loader": lambda: dw.Loader(*arguments, workers=given.workers, device=device),
    }
    times: dict[str, list[float]] = {name: [] for name in loaders}
    for _, (name, make) in itertools.product(range(ROUNDS), loaders.items()):
        times[name].append(seconds_a_step(step, make(), given.steps))
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"{hardware}, torch {torch.__version__}, {given}\n")
    print("| loader | ms a step | idle |\n|---|---|---|")
    for name, seconds in times.items():
        own, least = statistics.median(seconds), statistics.median(times["no loader"])
        print(f"| {name} | {1000 * own:.1f} | {1 - least / own:.1%} |")


if __name__ == "__main__":
    main()
