"""Compares the pixels of `dataworkers.images` with torchvision's, and a classifier's answers.

    python benchmarks/image_quality.py [--count 256] [--model resnet18.a1_in1k]

It needs the `images` extra, torchvision and timm, and the packages that `image_files.py` names.
The model is downloaded from Hugging Face; `--count 0` leaves it out.
"""

import argparse
import io
import tempfile

import numpy as np
import torch
from image_files import make_folder, photographs, picture
from PIL import Image
from torchvision import transforms
from torchvision.transforms import InterpolationMode, functional

from dataworkers.images import CenterCrop, Normalize
from dataworkers.images.boxes import Box, Extent, random_box
from dataworkers.images.decoding import open_picture
from dataworkers.images.resizing import resized_box

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
STEPS = [(0.1, 1), (1, 1.25), (1.25, 2.5), (2.5, 5), (5, 10), (10, 20)]


def jpeg_of(image):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def psnr(ours, theirs):
    error = np.mean((ours.astype(float) - np.asarray(theirs)) ** 2)
    return 10 * np.log10(255**2 / max(error, 1e-4))


def our_crop(source, box, side):
    return resized_box(open_picture(source), box, Extent(side, side), cut_first=True)


def scores(data, least, most, rng):
    """For boxes with these steps, the PSNR from the JPEG and from its decoded pixels."""
    image = opened(data)
    for _ in range(40):
        step, stretch = least * (most / least) ** rng.random(), rng.choice([1, 1.15, 4 / 3])
        side = min(224, int(min(image.size) / step / stretch))
        if side < 16:
            continue
        height, width = rng.permutation([round(side * step), round(side * step * stretch)]).tolist()
        top, left = rng.integers([image.height - height + 1, image.width - width + 1]).tolist()
        box = Box(top, left, height, width)
        theirs = functional.resized_crop(image, *box, [side, side])
        yield [psnr(our_crop(source, box, side), theirs) for source in (data, np.asarray(image))]


def print_psnr():
    rng, originals = np.random.default_rng(0), list(photographs().values())
    large = [picture(originals, (1600, 1200), rng) for _ in range(2)]
    files = [jpeg_of(image) for image in (*originals, *(o.reduce(3) for o in originals), *large)]
    print(f"PSNR in dB, median and least, on {len(files)} JPEGs\n")
    print("| box side / result side | boxes | from a JPEG | from an array |\n|---|---|---|---|")
    for least, most in STEPS:
        table = np.array([pair for data in files for pair in scores(data, least, most, rng)])
        cells = " | ".join(f"{np.median(column):.0f}, {column.min():.1f}" for column in table.T)
        print(f"| {least} to {most} | {len(table)} | {cells} |")


def training_views(data, rng):
    image = opened(data)
    box = random_box(Extent(image.height, image.width), (0.08, 1), (3 / 4, 4 / 3), rng)
    modes = (InterpolationMode.BILINEAR, InterpolationMode.BICUBIC)
    theirs = [functional.resized_crop(image, *box, [224, 224], mode) for mode in modes]
    return our_crop(data, box, 224), *theirs


def validation_views(data, rng):
    modes = (InterpolationMode.BILINEAR, InterpolationMode.BICUBIC)
    theirs = [functional.center_crop(functional.resize(opened(data), 256, m), 224) for m in modes]
    return CenterCrop(224, 256)(data), *theirs


@torch.inference_mode()
def answers(model, views):
    """The probabilities for our view, torchvision's, and torchvision's with another filter."""
    to_tensor = transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    ours = torch.from_numpy(Normalize(MEAN, STD)(views[0][None])[0])
    return model(torch.stack([ours, *map(to_tensor, views[1:])])).softmax(1).numpy()


def print_agreement(name, count):
    import timm

    model, rng = timm.create_model(name, pretrained=True).eval(), np.random.default_rng(0)
    print(f"\nHow often {name} gives the class that it gives for torchvision's pixels\n")
    print("| files | crop | ours | ours, where it is over 50% sure | torchvision's bicubic |")
    print("|---|---|---|---|---|")
    for size in [(500, 375), (1600, 1200)]:
        with tempfile.TemporaryDirectory() as folder:
            files = [path.read_bytes() for path in make_folder(folder, count, size)]
        for crop, views in [("random", training_views), ("central", validation_views)]:
            table = np.array([answers(model, views(data, rng)) for data in files])
            ours, theirs, bicubic = table.argmax(2).T
            same, sure = ours == theirs, table[:, 1].max(1) > 0.5
            print(
                f"| {size[0]}x{size[1]} | {crop} | {same.mean():.1%} | {same[sure].sum()} of "
                f"{sure.sum()} | {(bicubic == theirs).mean():.1%} |"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=256, help="files of each size to classify")
    parser.add_argument("--model", default="resnet18.a1_in1k")
    arguments = parser.parse_args()
    print_psnr()
    if arguments.count:
        print_agreement(arguments.model, arguments.count)
