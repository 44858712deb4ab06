"""`dataworkers.images` beside the parts of torchvision that it stands for."""

import numpy as np
import pytest
from support import installed, optional

from dataworkers.images import CenterCrop, Decode, Folder, Normalize
from dataworkers.images.boxes import Extent, random_box

installed("cv2", "simplejpeg")
torch, Image = optional("torch"), optional("PIL.Image")
datasets, transforms = optional("torchvision.datasets"), optional("torchvision.transforms")


def pattern(height, width):
    """It is smooth, but changes enough from pixel to pixel that a shift by one would show."""
    y, x, channel = np.ogrid[:height, :width, :3]
    return (127 + 60 * np.sin(y / 3 + channel) + 60 * np.sin(x / 3)).astype(np.uint8)


def test_a_folder_has_the_samples_of_image_folder(tmp_path):
    names = ["b/z.jpg", "b/A.PNG", "b/x/1.webp", "b/x y/1.bmp", "b/x/y/1.tif", "b/no.txt"]
    names += ["B/1.jpeg", "c/1.ppm", "loose.jpg", "../outside/1.pgm", "../outside/2.tiff"]
    root = tmp_path / "root"
    root.mkdir()
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    for link in ("linked", "b/linked"):
        (root / link).symlink_to(tmp_path / "outside")
    (root / "b/link.jpg").symlink_to(root / "loose.jpg")
    ours, theirs = Folder(root), datasets.ImageFolder(root)
    assert len(ours) == 12
    for name in ("classes", "class_to_idx", "samples", "targets"):
        assert getattr(ours, name) == getattr(theirs, name)


@pytest.mark.parametrize("extension", ["jpg", "png", "webp", "tiff"])
def test_exif_rotation_is_treated_as_in_image_folder(tmp_path, extension):
    exif = Image.Exif()
    exif[0x0112] = 6  # a quarter turn
    (tmp_path / "a").mkdir()
    Image.fromarray(pattern(20, 30)).save(tmp_path / "a" / f"1.{extension}", exif=exif)
    ours, theirs = Folder(tmp_path, Decode())[0][0], datasets.ImageFolder(tmp_path)[0][0]
    assert ours.shape == ((30, 20, 3) if extension == "tiff" else (20, 30, 3))
    np.testing.assert_allclose(ours, theirs, atol=1)


@pytest.mark.parametrize(
    ("size", "scale", "ratio"),
    [
        (Extent(375, 500), (0.08, 1), (3 / 4, 4 / 3)),
        (Extent(40, 400), (0.08, 1), (3 / 4, 4 / 3)),  # about half fall back to the centre
        (Extent(300, 100), (0.9, 1), (0.5, 2)),  # all do
        (Extent(4, 5), (0.08, 1), (0.25, 4)),
    ],
)
def test_boxes_are_distributed_as_in_random_resized_crop(size, scale, ratio):
    torch.manual_seed(0)
    rng, image, count = np.random.default_rng(0), torch.empty(1, *size), 2000
    draw = transforms.RandomResizedCrop.get_params
    ours = np.array([random_box(size, scale, ratio, rng) for _ in range(count)]).T
    theirs = np.array([draw(image, scale, ratio) for _ in range(count)]).T
    features = [[*box, box[2] * box[3], box[2] / box[3], box[1] + box[3]] for box in (ours, theirs)]
    for pair in zip(*features, strict=True):
        one, other = (np.searchsorted(np.sort(each), np.ravel(pair), "right") for each in pair)
        assert np.abs(one - other).max() / count < 0.062  # Kolmogorov-Smirnov, at 0.1%


@pytest.mark.parametrize("shape", [(75, 100), (101, 67), (48, 48), (5, 8), (33, 41), (30, 70)])
@pytest.mark.parametrize(
    ("size", "resize"), [(32, None), ((35, 44), None), (32, 37), (48, 48), ((40, 31), 33), (64, 96)]
)
def test_center_crop_has_the_geometry_of_resize_and_center_crop(shape, size, resize):
    pixels = pattern(*shape)
    image = Image.fromarray(pixels)
    theirs = transforms.CenterCrop(size)(transforms.Resize(resize)(image) if resize else image)
    np.testing.assert_allclose(CenterCrop(size, resize)(pixels), theirs, atol=8 if resize else 0)


def test_normalize_equals_to_tensor_and_normalize():
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    every_level = np.arange(256, dtype=np.uint8).repeat(3).reshape(8, 32, 3)
    theirs = transforms.Normalize(mean, std)(transforms.ToTensor()(every_level))
    assert np.array_equal(Normalize(mean, std)(every_level[None])[0], theirs.numpy())
