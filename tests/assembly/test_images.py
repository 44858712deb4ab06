"""A Pillow image that still reads from its file is copied like any other sample."""

import io

import numpy as np
import pytest
from support import optional

import dataworkers as dw
from dataworkers.assembly import copies
from dataworkers.executors import wire

ANIMATED = ["TIFF", "GIF", "PNG", "WEBP", "AVIF", "MPO"]


@pytest.fixture
def pillow():
    return optional("PIL.Image")


def save(pillow, path, form, count=1, shade=0):
    pillow.init()
    if form not in pillow.SAVE:
        pytest.skip(f"Pillow was built without {form}")
    first, *rest = [pillow.new("RGB", (16, 16), (shade + 40 * n, 9, 9)) for n in range(count)]
    first.save(path, form, **({"save_all": True, "append_images": rest} if rest else {}))
    return path


def red(image):
    return image.convert("RGB").getpixel((0, 0))[0]


def reds(image):
    return [red(frame) for frame in optional("PIL.ImageSequence").Iterator(image)]


@pytest.mark.parametrize("form", ANIMATED[:-1])
@pytest.mark.parametrize("read", [False, True])
def test_a_stream_of_frames_gives_each_frame(pillow, tmp_path, form, read):
    path = save(pillow, tmp_path / "a", form, 5)

    def frames():
        with pillow.open(path) as image:
            for frame in optional("PIL.ImageSequence").Iterator(image):
                if read:
                    frame.load()
                yield frame

    wanted = list(map(red, frames()))
    assert len(set(wanted)) == 5
    assert dw.Loader(frames, 5, map=red, workers=2).get().tolist() == wanted
    if form not in ("WEBP", "AVIF"):  # Their decoders cannot be pickled, so that loader ran inline.
        sent = [wire.loads(*wire.dumps(copies.snapshot(frame))) for frame in frames()]
        assert list(map(red, sent)) == wanted


@pytest.mark.parametrize("where", ["thread", "process"])
def test_an_image_keeps_its_frames(pillow, tmp_path, where):
    paths = [save(pillow, tmp_path / form, form, 3) for form in ANIMATED]
    wanted = [reds(pillow.open(io.BytesIO(path.read_bytes()))) for path in paths]
    images = [pillow.open(io.BytesIO(path.read_bytes())) for path in paths]
    for image in images[:3]:
        image.load()

    def look(image):
        return [image.seek(n) or image.convert("RGB").getpixel((0, 0))[0] for n in range(3)]

    for source in (images, iter(images)):
        assert list(dw.Loader(source, map=look, backend=where, workers=1)) == wanted
    assert {image.tell() for image in images} == {0}


@pytest.mark.parametrize("form", ["TIFF", "WEBP"])
def test_an_image_whose_frames_cannot_travel_keeps_them_or_is_refused(pillow, tmp_path, form):
    noise = np.random.default_rng(0).integers(0, 256, (3, 600, 600), np.uint8)
    first, *rest = map(pillow.fromarray, noise)
    first.save(tmp_path / "a", form, save_all=True, append_images=rest)

    def images():
        with pillow.open(tmp_path / "a") as image:
            image.seek(1)
            image.load()
            yield image

    assert list(dw.Loader(images, map=lambda image: getattr(image, "n_frames", 1))) == [3]
    with pytest.raises(Exception, match="without its other frames"):
        list(dw.Loader(images, map=red, backend="fork"))


@pytest.mark.parametrize("form", [*ANIMATED, "JPEG", "BMP", "PPM", "ICO", "JPEG2000", "TGA", "QOI"])
@pytest.mark.parametrize("large", [False, True])
def test_map_cannot_change_an_opened_image(pillow, tmp_path, monkeypatch, form, large):
    monkeypatch.setattr("dataworkers.assembly.images._LARGE_IMAGE_FILE", 1 if large else 2**27)
    path = save(pillow, tmp_path / "a", form, shade=80)

    def shrink(image):
        with image:
            image.thumbnail((4, 4))
            return type(image), image.filename, image.size, red(image)

    with pillow.open(path) as image:
        assert (
            list(dw.Loader([image] * 4, map=shrink, workers=2)) == [shrink(pillow.open(path))] * 4
        )
        assert image.size == (16, 16)
        assert abs(red(image) - 80) < 5


@pytest.mark.threads
def test_a_jpeg_is_decoded_by_map_and_keeps_its_draft(pillow, tmp_path):
    def images():
        with pillow.open(save(pillow, tmp_path / "a", "JPEG")) as image:
            image.draft("L", (8, 8))
            yield image

    loader = dw.Loader(images, map=lambda image: (bool(image.tile), np.asarray(image).shape))
    assert list(loader) == [(True, (8, 8))]


@pytest.mark.parametrize("form", ["PNG", "TIFF"])
def test_a_stream_may_write_over_its_file(pillow, tmp_path, form):
    def images():
        for shade in range(4):
            pillow.new("L", (4, 4), shade).save(tmp_path / "a", form)
            with pillow.open(tmp_path / "a") as image:
                yield image

    assert dw.Loader(images, 4, map=red).get().tolist() == [0, 1, 2, 3]
