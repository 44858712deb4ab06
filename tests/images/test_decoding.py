import io
import pickle
import struct
import zlib

import numpy as np
import pytest
from support import installed, optional, run_script

import dataworkers as dw
from dataworkers.images import CenterCrop, Decode, Folder, RandomCrop

installed("cv2", "simplejpeg")
Image = optional("PIL.Image")

KINDS = {
    "jpeg": ("RGB", "JPEG", {}),
    "full chroma": ("RGB", "JPEG", {"subsampling": 0}),
    "half chroma": ("RGB", "JPEG", {"subsampling": 1}),
    "progressive": ("RGB", "JPEG", {"progressive": True}),
    "rgb jpeg": ("RGB", "JPEG", {"keep_rgb": True}),
    "grey jpeg": ("L", "JPEG", {}),
    "cmyk": ("CMYK", "JPEG", {}),
    "png": ("RGB", "PNG", {}),
    "alpha": ("RGBA", "PNG", {}),
    "grey alpha": ("LA", "PNG", {}),
    "palette": ("P", "PNG", {"transparency": 3}),
    "one bit": ("1", "PNG", {}),
    "webp": ("RGBA", "WEBP", {}),
    "bmp": ("RGB", "BMP", {}),
    "tiff": ("RGB", "TIFF", {}),
    "ppm": ("RGB", "PPM", {}),
}


def by_pillow(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def converted(image, mode):
    image = image.convert(mode)
    if "A" in mode:
        image.putalpha(image.convert("L"))
    return image


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [(1, 1), (3, 5), (67, 45)])
def test_every_kind_is_decoded_as_by_pillow(photograph, encode, kind, size):
    mode, format, options = KINDS[kind]
    data = encode(converted(photograph.resize(size), mode), format, **options)
    pixels = Decode()(data)
    assert pixels.dtype == np.uint8 and pixels.flags.c_contiguous and pixels.flags.writeable
    # The two libraries may be built with different releases of libjpeg-turbo.
    np.testing.assert_allclose(pixels, by_pillow(data), atol=format == "JPEG")
    small = CenterCrop(2, resize=2)(data)
    np.testing.assert_allclose(small, CenterCrop(2, resize=2)(pixels), atol=12)


def test_bytes_paths_and_arrays_agree(photograph, encode, tmp_path):
    data, path = encode(photograph.resize((30, 20)), "PNG"), tmp_path / "really a png.jpg"
    path.write_bytes(data)
    pixels = by_pillow(data)
    for image in (data, bytearray(data), memoryview(data), path, str(path), pixels):
        assert np.array_equal(Decode()(image), pixels)
    assert np.array_equal(Decode()(pixels[..., 0]), pixels[..., [0, 0, 0]])


def test_extraneous_bytes_are_harmless(photograph, encode):
    data = encode(photograph)
    for place in (data.index(b"\xff\xdb"), len(data) - 2, len(data)):
        padded = data[:place] + b"\x01" * 32 + data[place:]
        np.testing.assert_allclose(Decode()(padded), by_pillow(data), atol=1)
        assert np.abs(Decode(100)(padded).astype(int) - Decode(100)(data)).mean() < 3


DAMAGE = {
    "empty": lambda data: b"",
    "text": lambda data: b"<html>Not found</html>",
    "cut in the header": lambda data: data[:30],
    "cut in half": lambda data: data[: len(data) // 2],
    "cut near the end": lambda data: data[:-100],
    "end zeroed": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
    "middle lost": lambda data: data[: len(data) // 2] + data[-100:],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("kind", ["jpeg", "progressive", "cmyk", "rgb jpeg", "png", "webp"])
def test_damage_is_an_error_that_names_the_file(photograph, encode, tmp_path, kind, damage):
    if (kind, damage) == ("webp", "end zeroed"):
        pytest.skip("WebP has neither a checksum nor an end marker")
    mode, format, options = KINDS[kind]
    data = encode(photograph.resize((160, 120)).convert(mode), format, **options)
    (tmp_path / "bad.jpg").write_bytes(DAMAGE[damage](data))
    for function in (Decode(), Decode(10)):
        with pytest.raises(ValueError, match=r"bad\.jpg is truncated or damaged"):
            function(tmp_path / "bad.jpg")


@pytest.mark.parametrize(("format", "lost"), [("PNG", 200), ("JPEG", 2), ("JPEG", 900)])
def test_pillows_setting_for_truncated_images_is_obeyed(
    photograph, encode, monkeypatch, format, lost
):
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    data = encode(photograph.resize((160, 120)), format)[:-lost]
    assert np.array_equal(dw.Loader([data], map=Decode()).get(), by_pillow(data))


@pytest.mark.parametrize(
    ("dtype", "format"),
    [("u2", "PNG"), ("u2", "PPM"), (">u2", "TIFF"), ("i4", "TIFF"), ("f4", "TIFF")],
)
def test_values_that_would_be_clipped_are_refused(encode, dtype, format):
    data = encode(Image.fromarray(np.full((4, 4), 1000, dtype)), format)
    for image in (data, Image.open(io.BytesIO(data))):
        with pytest.raises(ValueError, match=r"more than 8 bits.*scale it to uint8"):
            Decode()(image)


@pytest.mark.parametrize("format", ["TIFF", "GIF", "PNG", "WEBP"])
def test_several_frames_are_refused_until_one_is_chosen(encode, format):
    first, *rest = (Image.new("L", (4, 4), 50 * n) for n in range(5))
    data = encode(first, format, save_all=True, append_images=rest, lossless=True)
    image = Image.open(io.BytesIO(data))
    for given in (data, image):
        with pytest.raises(ValueError, match=r"several pages or frames.*copy"):
            Decode()(given)
    assert (Decode()(image.copy()) == 0).all()
    image.seek(2)
    assert (Decode()(image) == 100).all()


@pytest.mark.parametrize("format", ["TIFF", "MPO"])
def test_a_preview_is_not_another_frame(encode, format):
    preview = Image.new("RGB", (2, 2))
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    data = encode(Image.new("RGB", (8, 8)), format, save_all=True, append_images=[preview])
    image = Image.open(io.BytesIO(data))
    assert image.n_frames == 2
    assert Decode()(data).shape == Decode()(image).shape == (8, 8, 3)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_only_a_tiff_is_rotated(photograph, encode, format):
    exif = Image.Exif()
    exif[0x0112] = 6  # a quarter turn
    data = encode(photograph.resize((30, 20)), format, exif=exif)
    assert Decode()(data).shape == ((30, 20, 3) if format == "TIFF" else (20, 30, 3))
    np.testing.assert_allclose(Decode()(data), by_pillow(data), atol=1)


def lossless_jpeg(channels, side):
    """Every value is 128, as each is coded by one bit that means no change."""
    ids = range(1, channels + 1)
    segments = {
        0xC3: struct.pack(">BHHB", 8, side, side, channels)
        + b"".join(bytes([n, 0x11, 0]) for n in ids),
        0xC4: b"\0\1" + bytes(16),
        0xDA: bytes([channels, *(byte for n in ids for byte in (n, 0)), 1, 0, 0]),
    }
    header = b"".join(
        struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body for marker, body in segments.items()
    )
    return b"\xff\xd8" + header + bytes(side * side * channels // 8) + b"\xff\xd9"


@pytest.mark.parametrize("channels", [3, 4])
def test_a_lossless_jpeg_is_not_reduced(channels):
    """If it is, the process crashes."""
    pixels = Decode(8)(lossless_jpeg(channels, 512))
    assert pixels.shape == (8, 8, 3) and pixels.min() == pixels.max() > 0


def test_a_format_is_known_while_another_thread_loads_it(photograph, encode):
    """The other thread is played by the last check that `open` makes of the common formats."""
    result = run_script(f"""
        from PIL import Image
        from dataworkers.images import Decode

        class Formats(list):
            def __iter__(self):
                yield from self[:]
                Image.init()

        Image.ID = Formats()
        print(Decode()({encode(photograph.resize((3, 2)), "WEBP")!r}).shape)
    """)
    assert result.stdout == "(2, 3, 3)\n", result.stderr


def test_a_harmless_fault_does_not_hide_a_cut(photograph, encode):
    data = encode(photograph).replace(b"\xff\xdb", b"\x01\xff\xdb", 1)
    with pytest.raises(ValueError, match="an image of 9,000 bytes is truncated"):
        Decode()(data[:9000])


def test_too_many_pixels_are_refused_by_the_header(photograph, encode):
    jpeg, png = (bytearray(encode(photograph.resize((8, 8)), kind)) for kind in ("JPEG", "PNG"))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 20_000, 20_000)
    struct.pack_into(">II", png, 16, 20_000, 20_000)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    for data in (jpeg, png):
        with pytest.raises(ValueError, match="too many pixels"):
            Decode(8)(data)


def test_a_loader_names_a_damaged_file_or_skips_it(root, backend):
    path = root / "b" / "5.jpg"
    path.write_bytes(path.read_bytes()[:-200])
    options = {"map": RandomCrop(8), "workers": 1, "backend": backend, "retries": 1000}
    with dw.Loader(Folder(root), 4, max_skips=1, **options) as loader:
        assert [label for _, labels in loader for label in labels] == [0, 0, 0, 0, 1, 1, 1]
        (root / "b" / "6.jpg").write_bytes(b"")
        with pytest.raises(ValueError, match=r"[56]\.jpg is truncated"):
            list(loader)


def test_the_path_survives_a_pickle(root):
    (root / "a" / "0.jpg").write_bytes(b"?")
    with pytest.raises(ValueError, match=r"0\.jpg is truncated"):
        Decode()(pickle.loads(pickle.dumps(Folder(root)[0])))


def test_a_pillow_image_is_converted_as_its_file_is(photograph, encode):
    data = encode(photograph.convert("P"), "PNG")
    assert np.array_equal(Decode()(Image.open(io.BytesIO(data))), Decode()(data))
    with pytest.raises(ValueError, match="truncated or damaged"):
        Decode()(Image.open(io.BytesIO(data[:5000])))
