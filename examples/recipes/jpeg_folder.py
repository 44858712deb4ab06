"""A folder of JPEGs, with repeatable augmentation and one damaged file."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import dataworkers as dw


def load(path: Path) -> tuple[np.ndarray, int]:
    with Image.open(path) as file:
        image = np.asarray(file.convert("RGB"))
    top, left = dw.rng().integers(0, 17, 2)
    crop = image[top : top + 48, left : left + 48]
    return crop[:, ::-1] if dw.rng().random() < 0.5 else crop, int(path.stem)


with tempfile.TemporaryDirectory() as folder:
    for number in range(50):
        Image.effect_noise((64, 64), 50).save(f"{folder}/{number}.jpg")
    Path(folder, "7.jpg").write_bytes(b"damaged")

    paths = sorted(Path(folder).glob("*.jpg"))
    loader = dw.Loader(paths, 16, map=load, shuffle=True, max_skips=1)
    print([images.shape for images, _ in loader])
    print("skipped", [paths[skip.index].name for skip in loader.stats().skipped])
