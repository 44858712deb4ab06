"""A source of the images in a folder that has a subfolder for each class."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from dataworkers.core.checks import check_callable
from dataworkers.images.files import image_extensions, read_file

_LAYOUT = "Give a folder that has a subfolder of images for each class, as in root/cat/1.jpg"


class Folder:
    """Gives `(encoded image, label)`, with the classes and order of torchvision's `ImageFolder`.

    Unlike that, it leaves out hidden files and folders, and takes every image format of Pillow's.
    `transform` is applied to the encoded image. It is for work that `dw.Cached` should keep, such
    as `Decode`; random work belongs in the loader's `map`.
    """

    def __init__(
        self, root: str | os.PathLike[str], transform: Callable[[bytes], Any] | None = None
    ) -> None:
        if not isinstance(root, (str, os.PathLike)):
            raise TypeError(f"root must be the path of a folder, not {type(root).__name__}")
        if transform is not None:
            check_callable("transform", transform, "encoded_image")
        self.root = os.path.expanduser(root)
        self.transform = transform
        self.classes = _classes_in(self.root)
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        self.samples = [
            (path, label)
            for name, label in self.class_to_idx.items()
            for path in _images_in(os.path.join(self.root, name))
        ]
        self.targets = [label for _, label in self.samples]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        path, label = self.samples[index]
        image = read_file(path)
        return image if self.transform is None else self.transform(image), label

    def __dataworkers_contents__(self) -> list[object]:
        """What its items depend on, apart from the files' bytes. It names a cache's file."""
        listing = [
            f"{path.removeprefix(self.root).lstrip(os.sep)} {label}" for path, label in self.samples
        ]
        return [self.transform, "\n".join(listing)]

    def __repr__(self) -> str:
        return f"Folder({self.root!r}, transform={self.transform!r})"


def _classes_in(root: str) -> list[str]:
    if not os.path.isdir(root):
        raise FileNotFoundError(f"there is no folder {root!r}. {_LAYOUT}")
    with os.scandir(root) as entries:
        classes = _visible(entry.name for entry in entries if entry.is_dir())
    if not classes:
        raise FileNotFoundError(f"{root!r} has no subfolders. {_LAYOUT}")
    return classes


def _visible(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("."))


def _images_in(folder: str) -> list[str]:
    files = []
    for parent, folders, names in os.walk(folder, onerror=_fail, followlinks=True):
        folders[:] = _visible(folders)
        files += [(parent, name) for name in _visible(names)]
    extensions = image_extensions()
    paths = [os.path.join(*file) for file in sorted(files) if file[1].lower().endswith(extensions)]
    if not paths:
        raise FileNotFoundError(
            f"{folder!r} counts as a class, but no file in it has the extension of an image. "
            "Add images to it, or move it elsewhere"
        )
    return paths


def _fail(error: OSError) -> NoReturn:
    """`os.walk` would leave out a subfolder that it cannot list, and say nothing."""
    raise error
