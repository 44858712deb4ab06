"""Trains a small torchvision model with random augmentation, and resumes in the middle of an epoch.

    python examples/torchvision_resume.py FOLDER [--torch]

Kill it at any time and run it again: the final weights are those that torch's own loader gives.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torchvision import datasets, models
from torchvision.transforms import v2

from dataworkers.torch.data import DataLoader


def draw_shapes(folder: Path) -> None:
    """Stands in for your photos: a folder of JPEGs for each class."""
    rng = np.random.default_rng(0)
    for number in range(96):
        shape = ("ellipse", "line")[number % 2]
        image = Image.fromarray(rng.integers(0, 64, (48, 48, 3), np.uint8))
        box = [*rng.integers(2, 12, 2).tolist(), *rng.integers(36, 46, 2).tolist()]
        getattr(ImageDraw.Draw(image), shape)(box, fill="white")
        (folder / shape).mkdir(parents=True, exist_ok=True)
        image.save(folder / shape / f"{number}.jpg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--torch", action="store_true", help="use torch's loader, and never resume")
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    folder, resumable = arguments.folder, not arguments.torch
    draw_shapes(folder / "images")

    torch.manual_seed(0)
    augment = [v2.RandomResizedCrop(32, scale=(0.5, 1)), v2.RandomHorizontalFlip()]
    transform = v2.Compose([*augment, v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    dataset = datasets.ImageFolder(folder / "images", transform)
    kind = DataLoader if resumable else torch.utils.data.DataLoader
    loader = kind(dataset, batch_size=16, shuffle=True, num_workers=2)
    model = models.mobilenet_v3_small(num_classes=2, width_mult=0.5)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)

    parts, first_epoch = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    if resumable and (folder / "checkpoint.pt").exists():
        checkpoint = torch.load(folder / "checkpoint.pt")
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
        torch.set_rng_state(checkpoint["dropout"])
        first_epoch = checkpoint["epoch"]

    for epoch in range(first_epoch, arguments.epochs):
        for images, labels in loader:
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if resumable:
                checkpoint = {name: part.state_dict() for name, part in parts.items()}
                checkpoint |= {"epoch": epoch, "dropout": torch.get_rng_state()}
                torch.save(checkpoint, folder / "checkpoint.new")
                (folder / "checkpoint.new").replace(folder / "checkpoint.pt")
            print(f"epoch {epoch}: loss {loss.item():.3f}", flush=True)
    torch.save(model.state_dict(), folder / "weights.pt")


if __name__ == "__main__":
    main()
