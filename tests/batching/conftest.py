from pydoc_data.topics import topics

import numpy as np
import pytest


@pytest.fixture(scope="session", params=["paragraphs", "log-normal"])
def sequences(request):
    if request.param == "paragraphs":
        paragraphs = (
            p.strip().encode()[:512] for text in topics.values() for p in text.split("\n\n")
        )
        return [np.frombuffer(paragraph, np.uint8) for paragraph in paragraphs if paragraph]
    lengths = np.random.default_rng(0).lognormal(4.5, 0.8, 10_000).astype(int).clip(1, 512)
    return [np.ones(length, np.uint8) for length in lengths]
