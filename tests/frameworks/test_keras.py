import json
import subprocess
import sys
from pathlib import Path

from support import ENVIRONMENT, installed


def test_each_epoch_of_a_fit_sees_every_row_once():
    installed("torch", "jax", "keras")
    job = [sys.executable, Path(__file__).with_name("keras_job.py")]
    output = subprocess.check_output(job, env=ENVIRONMENT, text=True)
    assert json.loads(output.splitlines()[-1]) == [sum(4**n for n in range(10))] * 12
