"""Copies of Pillow images, which rely on what Pillow keeps in their attributes."""

from __future__ import annotations

import contextlib
import io
import os
import threading
import weakref
from typing import Any

from dataworkers.assembly.kinds import IMMUTABLE, is_unread_image

_MAPPED_FORMATS = ("BMP", "PPM", "TGA", "TIFF")
# From this many bytes on, a copy opens the file again rather than hold its contents in memory.
_LARGE_IMAGE_FILE = 2**27


def copy_image(image: Any) -> Any:
    """Copy an image with its class, tags and frames.

    One that may still read from its file gets its own copy of that, so the decoding is left to
    whoever uses the copy, and the source may seek or close its own. Opening the file again would
    not do: seeking each frame of an animation from its start takes quadratic time.
    """
    if "_decoder" in vars(image) and image.tell():
        # Otherwise each copy of an animation's frame would decode all those before it.
        image.load()
    file = file_of_image(image)
    if file is None and is_unread_image(image):
        return image  # Its file was closed too early, which Pillow will report.
    if file is None:
        # Pillow's own copy is always of the base class, without the format, file name or tags.
        pixels = vars(image.copy())  # This comes first, as it may decode the image.
        state = vars(image) | pixels
        if "_decoder" in state:
            state["_decoder"] = _NoDecoder()
    else:
        own = _own_file(image, file)
        state = _copy_pillow_state(vars(image), {id(file): own})
        if image.format in _MAPPED_FORMATS:
            state["load_seek"] = own.seek  # This keeps Pillow from mapping the file by its name.
    return image_with_state(type(image), state)


def image_with_state(kind: type, state: dict[str, Any]) -> Any:
    """Make an image of a class from its attributes, without calling its constructor."""
    image: Any = object.__new__(kind)
    vars(image).update(state)
    # The decoders of WebP and AVIF are written in C, and cannot be copied.
    if "_decoder" in state and state.get("fp") is not None:
        state["fp"].seek(0)
        image._decoder = kind(state["fp"])._decoder
    return image


def file_of_image(image: Any) -> Any:
    """The open file from which a Pillow image may still read, or None."""
    state = vars(image)
    # A GIF would seek if it were asked whether it is animated.
    for name in ("fp", "_fp") if state.get("is_animated", True) else ("fp",):
        with contextlib.suppress(Exception):  # Pillow leaves a stand-in that raises when used.
            if state.get(name) is not None and not getattr(state[name], "closed", False):
                return state[name]
    return None


def cannot_share_frames(image: Any) -> bool:
    """Whether it is an animated WebP or AVIF that has decoded a frame, and so dropped its file."""
    return "_decoder" in vars(image) and image.is_animated and file_of_image(image) is None


class _NoDecoder:
    """Stands for the decoder in a copy that has no file, and explains why it cannot be used."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            "this copy of an animation holds only its present frame; give the image to the loader "
            "before it is decoded or moved to another frame"
        )


# For each living image: a lock on its file's position, and the bytes, which all its frames share.
_encoded: dict[int, tuple[threading.Lock, list[bytes]]] = {}


def _own_file(image: Any, file: Any) -> Any:
    """Return a file with the same contents and position, for a copy of `image` to read."""
    if type(file) is io.BytesIO:
        own: Any = io.BytesIO(file.getvalue())
        own.seek(file.tell())
        return own
    entry: Any = (threading.Lock(), [])
    lock, data = _encoded.setdefault(id(image), entry)
    if lock is entry[0]:
        weakref.finalize(image, _encoded.pop, id(image), None)
    with lock:
        position = file.tell()
        if (own := _opened_again_if_large(file)) is None:
            if not data:
                file.seek(0)
                data.append(file.read())
                file.seek(position)
            own = io.BytesIO(data[0])
    own.seek(position)
    return own


def _opened_again_if_large(file: Any) -> Any:
    with contextlib.suppress(OSError):
        if type(file) is io.BufferedReader and isinstance(file.name, (str, bytes)):
            status = os.fstat(file.fileno())
            if status.st_size >= _LARGE_IMAGE_FILE and os.path.samestat(status, os.stat(file.name)):
                return open(file.name, "rb")
    return None


def _copy_pillow_state(value: Any, made: dict[int, Any]) -> Any:
    """A copy of Pillow's own objects and containers, in which `made` says what stands for what."""
    kind: Any = type(value)
    if kind in IMMUTABLE or id(value) in made:
        return made.get(id(value), value)
    if kind is dict:
        twin = made[id(value)] = {}
        twin.update({key: _copy_pillow_state(held, made) for key, held in list(value.items())})
    elif kind is list and not IMMUTABLE.issuperset(map(type, value)):
        made[id(value)] = [_copy_pillow_state(held, made) for held in value]
    elif kind in (list, set, bytearray) or kind.__name__ == "ImagingCore":
        made[id(value)] = value.copy()
    elif (
        kind.__module__.startswith("PIL.")
        and kind.__new__ is object.__new__
        and kind.__dictoffset__
    ):
        made[id(value)] = object.__new__(kind)
        vars(made[id(value)]).update(_copy_pillow_state(vars(value), made))
    return made.get(id(value), value)
