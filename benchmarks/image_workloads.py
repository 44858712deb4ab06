"""ImageNet-style training: JPEG files to cropped, flipped and normalised float32 batches."""

from __future__ import annotations

import functools
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from contestants import Epochs, Plan, Ways
from workloads import Workload

MEAN, STD, SIDE, CLASSES = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 224, 8


class Images(Workload):
    title = "JPEGs of 500 x 375"
    rows = 2048
    size = (500, 375)
    has_numbered_rows = False
    max_side: int | None = None  # of what is cached, if anything is
    is_cached = False

    def __init__(self) -> None:
        from image_files import make_folder

        width, height = self.size
        self.root = Path(tempfile.gettempdir(), f"dataworkers-jpegs-{width}x{height}-{self.rows}")
        if not self.root.exists():
            unfinished = self.root.with_suffix(".unfinished")
            shutil.rmtree(unfinished, ignore_errors=True)
            make_folder(unfinished, self.rows, self.size, classes=CLASSES)
            unfinished.rename(self.root)

    def sorted_labels(self) -> Any:
        return np.arange(CLASSES).repeat(self.rows // CLASSES)


class UsualImages(Images):
    title = "the same, with torchvision's usual pipeline for both"


class Photos(Images):
    title = "JPEGs of 1600 x 1200"
    rows = 512
    size = (1600, 1200)


class CachedImages(Images):
    title = "JPEGs of 500 x 375, cached"
    is_cached = True
    least_seconds = 4.0  # The first epoch does other work, so the workers must be tuned again.


class CachedSmaller(CachedImages):
    title = "JPEGs of 500 x 375, cached at 320"
    max_side = 320


def dataworkers(workload: Images) -> Ways:
    import dataworkers as dw
    from dataworkers.images import Decode, Folder, Normalize, RandomCrop

    def make() -> Epochs:
        source: Any = Folder(workload.root)
        if workload.is_cached:
            source = dw.Cached(Folder(workload.root, Decode(workload.max_side)), 2**31)
        crop, normalize = RandomCrop(SIDE), Normalize(MEAN, STD)
        return dw.Loader(source, 32, shuffle=True, map=crop, transform=normalize).__iter__

    def make_usual() -> Epochs:
        return dw.Loader(_folder(workload, transform=_usual()), 32, shuffle=True).__iter__

    return {"defaults": make_usual if isinstance(workload, UsualImages) else make}


def _normalised(images: Any) -> Any:
    import torch

    mean, std = (255 * torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))
    return images.to(torch.float32, memory_format=torch.contiguous_format).sub_(mean).div_(std)


def _folder(workload: Images, **options: Any) -> Any:
    from torchvision.datasets import ImageFolder

    return ImageFolder(workload.root, **options)


def _under_torch(workload: Images, workers: int = 2, **options: Any) -> Any:
    from torch.utils.data import DataLoader

    folder = _folder(workload, **options)
    return DataLoader(folder, 32, shuffle=True, num_workers=workers, persistent_workers=True)


def _usual() -> Any:
    from torchvision import transforms as t

    crop = [t.RandomResizedCrop(SIDE), t.RandomHorizontalFlip()]
    return t.Compose([*crop, t.ToTensor(), t.Normalize(MEAN, STD)])


def torch(workload: Images) -> Ways:
    def make(workers: int) -> Epochs:
        return _under_torch(workload, workers, transform=_usual()).__iter__

    counts = (2, 3, 4) if isinstance(workload, UsualImages) else (2,)
    return {f"{count} workers, as usual": functools.partial(make, count) for count in counts}


def torchvision_v2(workload: Images) -> Ways:
    if isinstance(workload, UsualImages):
        return {}
    import torch
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    crop = [v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()]

    def on_workers() -> Epochs:
        steps = [*crop, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
        return _under_torch(workload, loader=decode_image, transform=v2.Compose(steps)).__iter__

    def by_batch() -> Epochs:
        torch.set_num_threads(1)  # its pool would spin on the workers' cores
        loader = _under_torch(workload, loader=decode_image, transform=v2.Compose(crop))
        return lambda: ((_normalised(images), labels) for images, labels in loader)

    return {"normalised on the workers": on_workers, "uint8, normalised by batch": by_batch}


def spdl(workload: Images) -> Ways:
    # No peer caches, and it is not the fastest of them on these files.
    if workload.is_cached or isinstance(workload, UsualImages):
        return {}
    import spdl.io
    import torch
    from spdl.pipeline import PipelineBuilder
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import RandomResizedCrop

    samples = ImageFolder(workload.root).samples
    shape = torch.empty((3, *reversed(workload.size)), device="meta")  # it is spared the headers

    def frame(path: str) -> Any:
        top, left, height, width = RandomResizedCrop.get_params(shape, [0.08, 1], [3 / 4, 4 / 3])
        flip = "hflip," if np.random.random() < 0.5 else ""
        scale = f"scale={SIDE}:{SIDE}:flags=bilinear"
        filters = f"crop={width}:{height}:{left}:{top},{scale},{flip}format=pix_fmts=rgb24"
        return spdl.io.decode_packets(spdl.io.demux_image(path), filter_desc=filters)

    def batch(indices: list[int]) -> tuple[Any, Any]:
        paths, labels = zip(*(samples[index] for index in indices), strict=True)
        images = spdl.io.to_torch(spdl.io.convert_frames(list(map(frame, paths))))
        return _normalised(images.permute(0, 3, 1, 2)), np.array(labels)

    def epoch(threads: int, plan: Plan) -> Iterator[Any]:
        builder = PipelineBuilder().add_source(plan).pipe(batch, concurrency=threads)
        pipeline = builder.add_sink(8).build(num_threads=threads)
        with pipeline.auto_stop():
            yield from pipeline

    def make(threads: int) -> Epochs:
        torch.set_num_threads(1)
        return functools.partial(epoch, threads, Plan(workload))

    return {f"{n} threads, its own decoding": functools.partial(make, n) for n in (2, 3, 4)}


def dali(workload: Images) -> Ways:
    if workload.is_cached or isinstance(workload, UsualImages):
        return {}
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=32, device_id=None)
    def graph() -> Any:
        files, labels = fn.readers.file(file_root=str(workload.root), shuffle_after_epoch=True)
        images = fn.decoders.image_random_crop(files, random_area=(0.08, 1), device="cpu")
        images = fn.resize(images, size=(SIDE, SIDE), interp_type=types.INTERP_LINEAR)
        mean, std = ([255 * value for value in values] for values in (MEAN, STD))
        flip = fn.random.coin_flip()
        return fn.crop_mirror_normalize(images, mean=mean, std=std, mirror=flip), labels

    def epoch(pipeline: Any) -> Iterator[Any]:
        for _ in range(workload.rows // 32):
            images, labels = pipeline.run()  # The images stay in its own buffer, with no copy.
            yield images, labels.as_array().ravel().copy()

    def make(threads: int) -> Epochs:
        return functools.partial(epoch, graph(num_threads=threads))

    return {f"{n} threads, on the CPU": functools.partial(make, n) for n in (2, 3)}


def tf_data(workload: Images) -> Ways:
    if workload.is_cached or isinstance(workload, UsualImages):
        return {}
    import tensorflow as tf

    paths, labels = map(list, zip(*_folder(workload).samples, strict=True))
    mean, std = (255 * np.float32(values) for values in (MEAN, STD))

    def cropped(path: Any, label: Any) -> Any:
        data = tf.io.read_file(path)
        corner, size, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(data),
            tf.zeros((1, 0, 4)),
            min_object_covered=0,
            area_range=(0.08, 1),
            use_image_if_no_bounding_boxes=True,
        )
        image = tf.io.decode_and_crop_jpeg(data, tf.concat([corner[:2], size[:2]], 0), channels=3)
        # It is spared antialiasing and the change to channels first, as its users do neither.
        image = tf.image.resize(tf.image.random_flip_left_right(image), (SIDE, SIDE))
        return (image - mean) / std, label

    def make() -> Epochs:
        files = tf.data.Dataset.from_tensor_slices((paths, labels)).shuffle(len(paths))
        return files.map(cropped, tf.data.AUTOTUNE).batch(32).prefetch(tf.data.AUTOTUNE).__iter__

    return {"autotuned": make}


LIBRARIES: Any = {
    "dataworkers": dataworkers,
    "torch": torch,
    "torchvision v2": torchvision_v2,
    "SPDL": spdl,
    "DALI": dali,
    "tf.data": tf_data,
}
