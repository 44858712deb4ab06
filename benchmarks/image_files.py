"""Makes folders of JPEGs from photographs that ship in scikit-learn, scikit-image and matplotlib.

python benchmarks/image_files.py FOLDER [--count 512] [--size 500 375]
"""

import argparse
import math
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

SHIPPED = {
    "sklearn": ["datasets/images/china.jpg", "datasets/images/flower.jpg"],
    "skimage": [
        "data/astronaut.png", "data/chelsea.png", "data/coffee.png", "data/motorcycle_left.png",
        "data/rocket.jpg",
    ],
    "matplotlib": ["mpl-data/sample_data/grace_hopper.jpg"],
}  # fmt: skip
TILE = 512  # about the size of those photographs


def photographs():
    """Those that are installed, by name."""
    paths = [
        Path(spec.origin).parent / file
        for package, files in SHIPPED.items()
        if (spec := find_spec(package))
        for file in files
    ]
    if not paths:
        raise SystemExit(f"No photographs were found; install some of {', '.join(SHIPPED)}")
    return {path.stem: Image.open(path).convert("RGB") for path in paths}


def view_of(photograph, size, rng):
    """A random part of it, which is mirrored half of the time."""
    width, height = size
    zoom = min(photograph.width / width, photograph.height / height) * rng.uniform(0.8, 1)
    left = rng.uniform(0, photograph.width - zoom * width)
    top = rng.uniform(0, photograph.height - zoom * height)
    box = (left, top, left + zoom * width, top + zoom * height)
    view = photograph.resize(size, Image.Resampling.LANCZOS, box)
    return view.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else view


def picture(sources, size, rng):
    """A large one joins several views, as one enlarged view would be too smooth to be typical."""
    counts = [math.ceil(side / TILE) for side in size]
    tile = tuple(math.ceil(side / count) for side, count in zip(size, counts, strict=True))
    whole = Image.new("RGB", size)
    for column, row in np.ndindex(*counts):
        view = view_of(sources[rng.integers(len(sources))], tile, rng)
        whole.paste(view, (column * tile[0], row * tile[1]))
    return whole


def make_folder(root, count, size=(500, 375), *, classes=10, quality=90, seed=0):
    """`count` JPEGs of this (width, height), in a folder for each class. Returns their paths."""
    sources = list(photographs().values())
    paths = []
    for number in range(count):
        path = Path(root) / f"class-{number % classes}" / f"{number:06}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng([seed, number])
        picture(sources, tuple(size), rng).save(path, quality=quality)
        paths.append(path)
    return paths


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--count", type=int, default=512)
    parser.add_argument(
        "--size", type=int, nargs=2, default=(500, 375), metavar=("WIDTH", "HEIGHT")
    )
    arguments = parser.parse_args()
    written = make_folder(arguments.folder, arguments.count, arguments.size)
    print(f"{sum(path.stat().st_size for path in written) / len(written):,.0f} bytes a file")
