import io
import subprocess
import sys

import numpy as np
import pytest
from support import ENVIRONMENT, installed, optional

from dataworkers.images import Decode
from dataworkers.images.boxes import Box, Extent
from dataworkers.images.decoding import open_picture
from dataworkers.images.resizing import resized_box

installed("cv2", "simplejpeg")
Image = optional("PIL.Image")


def psnr(ours, theirs):
    assert ours.shape == np.shape(theirs)
    return 10 * np.log10(255**2 / max(np.mean((ours.astype(float) - theirs) ** 2), 1e-9))


@pytest.fixture(scope="module")
def jpeg(photograph, encode):
    return encode(photograph.crop((0, 0, 635, 427)), quality=90)  # no reduction divides its sides


@pytest.mark.parametrize("step", [0.1, 0.6, 1, 1.24, 1.5, 2, 2.45, 2.52, 3.9, 5.05, 8, 10.1, 40])
def test_a_box_is_within_32_db_of_pillow(jpeg, step):
    image, rng = Image.open(io.BytesIO(jpeg)), np.random.default_rng(0)
    for stretch in (1, 1, 1.3):
        size = Extent(*[min(224, int(400 / step))] * 2)
        height, width = round(size.height * step), round(size.width * step * stretch)
        top, left = map(int, rng.integers([427 - height + 1, 635 - width + 1]))
        theirs = image.crop((left, top, left + width, top + height)).resize(size, Image.BILINEAR)
        for source in (jpeg, np.asarray(image)):
            box = Box(top, left, height, width)
            assert psnr(resized_box(open_picture(source), box, size, cut_first=True), theirs) > 32


@pytest.mark.parametrize("step", [1.03, 1.25, 1.5, 1.777, 2, 3.5])
def test_a_box_between_pixels_lands_where_it_should(step):
    y, x, _ = np.ogrid[:160, :160, :3]
    waves = np.repeat(127 + 60 * np.sin(y / 3) + 60 * np.sin(x / 3), 3, 2).astype(np.uint8)
    for top, left in np.random.default_rng(0).uniform(5, 6, (20, 2)):
        box, corners = Box(top, left, 40 * step, 40 * step), (left + 40 * step, top + 40 * step)
        ours = resized_box(open_picture(waves), box, Extent(40, 40), cut_first=False)
        theirs = Image.fromarray(waves).resize((40, 40), Image.BILINEAR, (left, top, *corners))
        assert psnr(ours, theirs) > 43  # a tenth of a pixel on both axes would give 42


def test_a_thumbnail_is_enlarged_with_pillows_colours(photograph, encode):
    data = encode(photograph.resize((12, 8)), quality=90)
    ours = resized_box(open_picture(data), Box(0, 0, 8, 12), Extent(64, 64), cut_first=True)
    assert psnr(ours, Image.open(io.BytesIO(data)).resize((64, 64), Image.BILINEAR)) > 48


@pytest.mark.parametrize(
    "size", [Extent(400, 600), Extent(700, 900), Extent(330, 500), Extent(1, 900)]
)
def test_a_large_result_has_no_seams(photograph, size):
    picture = open_picture(np.asarray(photograph))
    ours = resized_box(picture, Box(0, 0, 427, 640), size, cut_first=True)
    assert psnr(ours, photograph.resize(size[::-1], Image.BILINEAR)) > 35


@pytest.mark.parametrize(
    ("max_side", "size"), [(1000, (635, 427)), (320, (320, 215)), (100, (100, 67)), (1, (1, 1))]
)
def test_decode_bounds_the_longer_side(jpeg, max_side, size):
    pixels = Decode(max_side)(jpeg)
    assert psnr(pixels, Image.open(io.BytesIO(jpeg)).resize(size, Image.BILINEAR)) > 32
    assert np.array_equal(pixels, Decode(max_side)(jpeg))


def test_the_layout_of_an_array_does_not_matter(photograph):
    pixels = np.asarray(photograph)
    views = [pixels[::-1, ::-1, ::-1], pixels[::2, ::3], np.asfortranarray(pixels)]
    for view in [*views, np.broadcast_to(pixels[0], pixels.shape)]:
        for decode in (Decode(), Decode(200), Decode(20)):
            assert np.array_equal(decode(view), decode(view.copy()))
            assert decode(view).flags.c_contiguous


THREADS = """
import os, cv2, numpy as np
import dataworkers as dw
from dataworkers.images import CenterCrop, Decode, Normalize, RandomCrop

cv2.setNumThreads(4)
before = os.listdir("/proc/self/task")
for side, size in [(300, 224), (400, 309), (990, 320), (1100, 600), (200, 1100)]:
    pixels = np.zeros((side, side, 3), np.uint8)
    for crop in (RandomCrop(size, (0.9, 1)), CenterCrop(size, size + 9), Decode(size)):
        list(dw.Loader([pixels] * 2, 2, map=crop, transform=Normalize(0, 1), workers=0))
assert os.listdir("/proc/self/task") == before and cv2.getNumThreads() == 4
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_opencv_never_starts_its_threads():
    assert subprocess.run([sys.executable, "-c", THREADS], env=ENVIRONMENT).returncode == 0
