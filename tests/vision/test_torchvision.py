"""torchvision needs a torch of its own, so CI runs this folder in another environment."""

import numpy as np
import pytest
from support import optional, through_json

import dataworkers as dw

torch = optional("torch")
torchvision = optional("torchvision")
tv_tensors, v2 = optional("torchvision.tv_tensors"), optional("torchvision.transforms.v2")


def scene(index):
    pixels = torch.zeros(1, 4, 10, dtype=torch.uint8)
    pixels[..., :2] = 1
    boxes = tv_tensors.BoundingBoxes([[0, 0, 2, 4]], format="XYXY", canvas_size=(4, 10))
    return {"image": tv_tensors.Image(pixels), "mask": tv_tensors.Mask(pixels[0]), "boxes": boxes}


def assert_flipped(sample):
    assert type(sample["mask"]) is tv_tensors.Mask
    assert sample["boxes"].canvas_size == (4, 10)
    assert sample["boxes"].reshape(-1, 4)[0].tolist() == [8, 0, 10, 4]
    for name in ("image", "mask"):
        assert sample[name].flatten()[:10].tolist() == [0] * 8 + [1] * 2


@pytest.mark.parametrize("stage", ["map", "collate", "consumer"])
@pytest.mark.parametrize("make", [list, iter])
def test_an_image_is_flipped_with_its_mask_and_boxes(make, stage):
    flip = v2.RandomHorizontalFlip(1)
    options = {
        "map": {"batch_size": 2, "map": flip},
        "collate": {"batch_size": 2, "collate": lambda samples: flip(samples[0])},
        "consumer": {"device": "cpu"},
    }[stage]
    batch = dw.Loader(make([scene(0), scene(1)]), **options).get()
    assert_flipped(flip(batch) if stage == "consumer" else batch)


def test_a_whole_batch_is_flipped_with_its_masks_and_never_without_its_boxes():
    flip, scenes = v2.RandomHorizontalFlip(1), [scene(0), scene(1)]
    pairs = [(sample["image"], sample["mask"]) for sample in scenes]
    for field in dw.Loader(pairs, 2, transform=flip).get():
        assert field.flatten()[:10].tolist() == [0] * 8 + [1] * 2
    with pytest.raises(ValueError, match="got 3D"):  # torchvision takes one image's boxes at a time
        dw.Loader(scenes, 2, transform=flip).get()


def test_so_it_is_in_a_worker_process():
    scenes = [scene(n) for n in range(2)]
    loader = dw.Loader(
        iter(scenes), 2, map=v2.RandomHorizontalFlip(1), backend="process", workers=1
    )
    assert_flipped(loader.get())


@pytest.fixture
def folder(tmp_path):
    from PIL import Image

    for number in range(12):
        (tmp_path / str(number % 2)).mkdir(exist_ok=True)
        pixels = np.random.default_rng(number).integers(0, 256, (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / str(number % 2) / f"{number}.png")
    steps = [v2.RandomResizedCrop(8), v2.RandomHorizontalFlip(), v2.PILToTensor()]
    return torchvision.datasets.ImageFolder(tmp_path, v2.Compose(steps))


@pytest.mark.timeout(180)
def test_random_transforms_in_processes_are_repeatable(folder):
    def make(workers):
        return dw.Loader(folder, 4, workers=workers, backend="process")

    def pixels(batches):
        return [images.numpy().tobytes() for images, _ in batches]

    reference = make(0)
    first, state = pixels(reference.steps(1)), through_json(reference.state_dict())
    expected = first + pixels(reference.steps(5))
    assert len(set(expected)) == 6
    with make(2) as loader:
        assert pixels(loader.steps(6)) == expected
        loader.load_state_dict(state)
        assert pixels(loader.steps(5)) == expected[1:]


@pytest.mark.parametrize("collate", [None, dw.Pad()])
def test_boxes_may_differ_in_their_canvas_but_not_in_their_format(collate):
    def batch(*kinds):
        boxes = [
            tv_tensors.BoundingBoxes([[0, 0, 2, 4]], format=f, canvas_size=c) for f, c in kinds
        ]
        found = dw.Loader(boxes, 2, collate=collate).get()
        return found.values if collate else found

    assert batch(("XYXY", (4, 10)), ("XYXY", (8, 8))).shape == (2, 1, 4)
    with pytest.raises(dw.BatchError, match=r"differ in their format.*XYXY.*XYWH"):
        batch(("XYXY", (4, 10)), ("XYWH", (4, 10)))
