"""These tests skip without a GPU. `scripts/test-gpu` runs them, and there they fail without one."""

import os

import pytest
from ranks.launch import job_server as job_server
from support import optional


@pytest.fixture(scope="session", autouse=True)
def has_gpu():
    if not optional("torch").cuda.is_available():
        (pytest.fail if os.environ.get("DATAWORKERS_REQUIRE_GPU") else pytest.skip)("needs a GPU")
