"""The drop-in against torch's loader, on torchvision's pipelines."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
from support import ENVIRONMENT, ROOT, optional

torchvision = optional("torchvision")

import torch  # noqa: E402
from PIL import Image  # noqa: E402
from torch_layer.subjects import assert_as_torch_and_resumable, seed_worker  # noqa: E402
from torchvision import transforms as v1  # noqa: E402
from torchvision import tv_tensors  # noqa: E402
from torchvision.transforms import v2  # noqa: E402


@pytest.fixture
def folder(tmp_path):
    for number in range(24):
        (tmp_path / str(number % 3)).mkdir(exist_ok=True)
        pixels = np.random.default_rng(number).integers(0, 255, (40, 50, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / str(number % 3) / f"{number}.jpg")
    return tmp_path


def mixed_up(samples):
    return v2.MixUp(num_classes=3)(*torch.utils.data.default_collate(samples))


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        (
            [v1.RandomResizedCrop(32), v1.ColorJitter(0.4), v1.ToTensor()],
            {"worker_init_fn": seed_worker},
        ),
        ([v2.RandomResizedCrop(32), v2.RandAugment(), v2.ToImage()], {"persistent_workers": True}),
        ([v2.RandomCrop(32), v2.ToImage(), v2.ToDtype(torch.float32)], {"collate_fn": mixed_up}),
    ],
)
def test_an_image_folder(folder, steps, options):
    dataset = torchvision.datasets.ImageFolder(folder, v1.Compose(steps))
    assert_as_torch_and_resumable(lambda: dataset, 4, shuffle=True, **options)


def test_detection_targets():
    augment = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomZoomOut(p=1)])

    class Scenes:
        def __len__(self):
            return 16

        def __getitem__(self, index):
            boxes = tv_tensors.BoundingBoxes(
                [[1, 2, 9, 9]] * (1 + index % 3), format="XYXY", canvas_size=(99, 99)
            )
            target = {"boxes": boxes, "masks": tv_tensors.Mask(torch.rand(1, 99, 99) > 0.5)}
            return augment(tv_tensors.Image(torch.rand(3, 99, 99)), target)

    def apart(samples):
        return tuple(zip(*samples, strict=True))

    assert_as_torch_and_resumable(Scenes, 2, shuffle=True, collate_fn=apart)


@pytest.mark.timeout(180)
def test_the_example_ends_with_torchs_weights_also_if_it_is_killed(tmp_path):
    def start(name, *options):
        command = [sys.executable, ROOT / "examples" / "torchvision_resume.py", tmp_path / name]
        return subprocess.Popen([*command, *options], env=ENVIRONMENT, stdout=subprocess.PIPE)

    def finish(name, *options):
        with start(name, *options) as job:
            steps = len(job.stdout.readlines())
        assert job.returncode == 0
        return steps, [w.tolist() for w in torch.load(tmp_path / name / "weights.pt").values()]

    with start("killed") as job:
        assert len(list(itertools.islice(job.stdout, 8))) == 8  # of 6 in each epoch
        job.kill()
        job.stdout.read()  # ends when its workers have
    steps, resumed = finish("killed")
    assert 0 < steps <= 10
    assert resumed == finish("whole")[1] == finish("torch", "--torch")[1]
