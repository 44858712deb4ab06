import io
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import installed, optional


@pytest.fixture(scope="session")
def photograph():
    """It has much fine detail, which shows errors of filtering and alignment."""
    installed("sklearn")
    path = Path(find_spec("sklearn").origin).parent / "datasets/images/china.jpg"
    return optional("PIL.Image").open(path).convert("RGB")


@pytest.fixture(scope="session")
def encode():
    def encode(image, format="JPEG", **options):
        file = io.BytesIO()
        image.save(file, format, **options)
        return file.getvalue()

    return encode


@pytest.fixture
def root(tmp_path, photograph):
    """Eight JPEGs, in two classes."""
    for number in range(8):
        folder = tmp_path / "ab"[number // 4]
        folder.mkdir(exist_ok=True)
        part = photograph.crop((40 * number, 200, 40 * number + 90, 260 + number))
        part.save(folder / f"{number}.jpg")
    return tmp_path
