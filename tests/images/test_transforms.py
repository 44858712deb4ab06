import pickle
import sys
from typing import NamedTuple

import numpy as np
import pytest
from support import installed, optional

import dataworkers as dw
from dataworkers.images import CenterCrop, Decode, Folder, Normalize, RandomCrop
from dataworkers.images.libraries import libraries

installed("cv2", "simplejpeg", "PIL")

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def noise(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def epochs(root, **options):
    steps = {"map": RandomCrop((16, 24)), "transform": Normalize(MEAN, STD)}
    with dw.Loader(Folder(root), 4, **steps, **options) as loader:
        return [np.concatenate([images for images, _ in loader]) for _ in range(2)]


def test_crops_depend_on_the_seed_and_epoch_alone(root, backend):
    first, second = epochs(root, workers=0)
    assert first.shape == (8, 3, 16, 24)
    assert np.array_equal(epochs(root, workers=2, backend=backend), [first, second])
    assert not np.array_equal(first, second)
    assert not np.array_equal(first, epochs(root, workers=0, seed=1)[0])


@pytest.mark.parametrize(("flip", "least", "most"), [(True, 80, 120), (False, 0, 0)])
def test_half_of_the_crops_are_flipped(flip, least, most):
    image = noise(6, 6, 3)
    crop = RandomCrop(6, scale=(1, 1), ratio=(1, 1), flip=flip)
    crops = dw.Loader([image] * 200, 200, map=crop, workers=0).get()
    flipped = (crops == image[:, ::-1]).all(axis=(1, 2, 3))
    assert least <= flipped.sum() <= most
    assert (crops[~flipped] == image).all()


@pytest.mark.parametrize("shape", [(1, 1), (1, 500), (500, 1), (2, 3), (3, 40_000)])
def test_any_shape_can_be_cropped(shape):
    image = np.full((*shape, 3), (10, 20, 30), np.uint8)
    for crop in (RandomCrop(8), RandomCrop(8, ratio=(3, 4)), CenterCrop(8, 9)):
        crops = dw.Loader([image] * 4, 4, map=crop, workers=0).get()
        assert crops.shape == (4, 8, 8, 3) and (crops == (10, 20, 30)).all()


class Labelled(NamedTuple):
    image: object
    label: int


@pytest.mark.parametrize(
    "function", [Decode(), Decode(4), CenterCrop(6), CenterCrop(4, 5)], ids=repr
)
def test_the_first_field_is_replaced_by_a_new_array(function):
    image = noise(6, 6, 3)
    image.flags.writeable = False
    expected = function(image)
    assert expected.flags.writeable and not np.shares_memory(expected, image)
    pixels, *rest = pickle.loads(pickle.dumps(function))((image, 1, "a"))
    assert np.array_equal(pixels, expected) and rest == [1, "a"]
    assert np.array_equal(function(Labelled(image, 1)).image, expected)


@pytest.mark.parametrize("function", [RandomCrop(8), CenterCrop(8), Decode(8)], ids=repr)
def test_a_mask_or_boxes_are_not_left_behind(function, tmp_path):
    image, mask = noise(32, 48, 3), optional("PIL.Image").fromarray(noise(32, 48))
    paths = [tmp_path / "image.png", tmp_path / "mask.png"]
    for path in paths:
        mask.save(path)
    others = [mask, noise(32, 48), noise(5, 32, 48), noise(16, 24), paths[1].read_bytes()]
    others += [np.ones((3, 4)), {"masks": [noise(32, 48)]}, [{"bbox": [0, 0, 4, 4]}]]
    for sample in [*((image, 0, other) for other in others), tuple(paths)]:
        with pytest.raises(ValueError, match=r"field [12].* looks like a mask.*transforms\.v2"):
            dw.Loader([sample], map=function).get()
        assert Decode(48)(sample)[0].shape == (32, 48, 3)
    labels = (paths[0], "cat.png", b"3", np.eye(10)[3], noise(2, 3), {"mask": noise(5, 77)})
    assert dw.Loader([(paths[0], *labels)], map=function).get()[0].shape[1] == 8


@pytest.mark.parametrize("shape", [(0, 4, 4), (1, 1, 1), (3, 1, 7), (70, 32, 31), (2, 300, 301)])
def test_normalize_follows_its_formula(shape):
    images = noise(*shape, 3)
    for batch in (images, images[:, ::-1, :, ::-1], images[::2]):
        result, labels = Normalize(MEAN, STD)((batch, "labels"))
        assert result.dtype == np.float32 and result.flags.c_contiguous and labels == "labels"
        expected = ((batch / 255 - MEAN) / STD).transpose(0, 3, 1, 2)
        np.testing.assert_allclose(result, expected, atol=1e-6)


def test_normalize_reuses_only_memory_that_nothing_refers_to():
    normalize, white = Normalize(0, 1), np.full((4, 64, 64, 3), 255, np.uint8)
    kept = normalize(white)[1]
    address = normalize(white * 0).ctypes.data
    assert normalize(white * 0).ctypes.data == address
    assert (kept == 1).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RandomCrop(0), "size must be a whole number"),
        (lambda: RandomCrop((1, 2, 3)), r"or \(height, width\)"),
        (lambda: RandomCrop(8, scale=0.5), r"scale must be \(least, most\)"),
        (lambda: RandomCrop(8, scale=(8, 100)), "share of the area"),
        (lambda: RandomCrop(8, ratio=(2, 1)), r"ratio must be \(least, most\)"),
        (lambda: RandomCrop(8, flip=0.5), "flip must be True or False"),
        (lambda: CenterCrop(8, resize=(9, 9)), "resize must be a whole number"),
        (lambda: Decode(b"image"), "max_side must be a whole number"),
        (lambda: Decode()({"jpg": b""}), "not dict. Give this as map.* pick out the image"),
        (lambda: Decode()(noise(3, 8, 8)), r"not uint8 \[3, 8, 8\]"),
        (lambda: Decode()(np.zeros((8, 8, 3))), "not float64"),
        (lambda: Decode()(noise(0, 8, 3)), r"not uint8 \[0, 8, 3\]"),
        (lambda: Normalize((1, 1), 1), "three for red, green and blue"),
        (lambda: Normalize(None, 1), "mean must be a finite number"),
        (lambda: Normalize(0, 0), "std must be above 0"),
        (lambda: Normalize(127.5, 127.5), "divide mean and std by 255"),
        (lambda: Normalize(0, 1)(noise(8, 8, 3)), "loader's transform"),
        (lambda: Normalize(0, 1)([b"jpeg"]), "a crop as its map"),
    ],
)
def test_a_bad_argument_is_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_missing_library_names_the_extra(monkeypatch):
    libraries.cache_clear()
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    with pytest.raises(ImportError, match=r"dataworkers\[images\]"):
        RandomCrop(8)
