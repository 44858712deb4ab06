"""The part of tests/hazards/test_conformance.py that needs torchvision or albumentations."""

import os

import numpy as np
import pytest
from plain import assert_parallel, check_draws, loaded_rows
from support import optional

import dataworkers as dw

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks the internet for a version
torch, torchvision = optional("torch"), optional("torchvision")
PIXELS = np.random.default_rng(0).integers(0, 255, (32, 32, 3), np.uint8)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "cat").mkdir()
    for number in range(24):
        optional("PIL.Image").fromarray(PIXELS).save(tmp_path / "cat" / f"{number}.png")
    return tmp_path


@pytest.mark.parametrize("version", ["transforms", "transforms.v2"])
def test_torchvisions_usual_pipeline(folder, version):
    t = optional(f"torchvision.{version}")
    steps = [t.RandomResizedCrop(4), t.RandomHorizontalFlip(), t.ColorJitter(0.4, 0.4, 0.4)]
    steps += [t.RandAugment(), t.PILToTensor()]
    dataset = torchvision.datasets.ImageFolder(folder, t.Compose(steps))
    check_draws(lambda **options: dw.Loader(dataset, 4, map=lambda pair: pair[0], **options), 24)
    assert_parallel(dataset)


def test_a_seed_before_an_image_and_again_before_its_mask():
    crop, image = torchvision.transforms.RandomCrop(4), torch.arange(1024).reshape(1, 32, 32)

    def pair(_):
        seed = np.random.randint(2**31)
        torch.manual_seed(seed)
        first = crop(image)
        torch.manual_seed(seed)
        return torch.stack([first, crop(image)])

    pairs = loaded_rows(dw.Loader(range(200), 8, map=pair))
    assert all(first == second for first, second in pairs)
    assert len(set(map(repr, pairs))) > 200


def test_a_transform_that_the_loop_resizes(folder):
    t = torchvision.transforms
    dataset = torchvision.datasets.ImageFolder(folder, t.Compose([t.Resize(4), t.ToTensor()]))
    with dw.Loader(dataset, 2) as loader:
        for size in (8, 16):
            dataset.transform.transforms[0].size = size
            assert [images.shape[-1] for images, _ in loader.steps(2)] == [size, size]


@pytest.mark.parametrize("seed", [None, 0])
def test_albumentations(seed):
    a = optional("albumentations")

    class Brighter(a.ImageOnlyTransform):
        def apply(self, img, **params):
            return img + self.random_generator.integers(0, 50, img.shape, np.uint8)

    def make_map():
        steps = [a.RandomCrop(4, 4), a.OneOf([a.HorizontalFlip(), a.Rotate()]), Brighter(p=1)]
        augment = a.Compose(steps, seed=seed)
        return lambda image: augment(image=image)["image"]

    check_draws(lambda **options: dw.Loader([PIXELS] * 64, 4, map=make_map(), **options), 64)
    assert_parallel([PIXELS] * 64, map=make_map())
