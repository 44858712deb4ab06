"""examples/corpus_lm.py, with each rank's batches logged. Run it on loopback only.

At the step HOLD_AT, every rank says so and waits to be killed.
"""

import os
import pickle
import runpy
import signal
import sys
from pathlib import Path

import dataworkers as dw

steps = dw.Loader.steps


def logged_steps(loader, count, info):
    with Path(sys.argv[1], "{WORLD_SIZE}-{RANK}.log".format_map(os.environ)).open("wb", 0) as log:
        for batch, info in steps(loader, count, info=True):
            if str(info.total_step) == os.environ.get("HOLD_AT"):
                os.write(1, b"holding\n")
                signal.pause()
            log.write(pickle.dumps((info.total_step, (batch, info.origins))))
            yield batch, info


dw.Loader.steps = logged_steps
runpy.run_path(str(Path(__file__).parents[2] / "examples" / "corpus_lm.py"), run_name="__main__")
