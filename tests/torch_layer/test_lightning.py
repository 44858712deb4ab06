"""Real jobs under Lightning. Importing it takes seconds, so each job makes many checks."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import ENVIRONMENT, installed, loopback_only

pytestmark = pytest.mark.timeout(240)

MAIN_KINDS = [["check_kind", kind] for kind in ("indexed", "packed", "drop-in")]
ONE_RANK = [
    *(["check_kind", kind] for kind in ("stream", "skips", "drop-in workers", "subclass")),
    *(["check_max_steps", kind] for kind in ("indexed", "packed", "drop-in")),
    *(["check_failure", kind] for kind in ("indexed", "packed", "drop-in")),
    *(["check_cut_validation", kind] for kind in ("indexed", "drop-in")),
    *(["check_plain_states", kind] for kind in ("indexed", "drop-in")),
    ["check_places", "drop-in stream", ["batch 0.0", "batch 1.3", "last 0", "epoch=1.ckpt"], {}],
    ["check_places", "drop-in", ["start 0", "start 1", "validated 0.3"], {}],
    ["check_places", "indexed", ["batch 1.1", "validated 1.4"], {"val_check_interval": 2}],
    ["check_places", "pair", ["batch 1.1", "batch 1.2", "epoch=0.ckpt"], {}],
    ["check_places", "indexed", ["last 0", "epoch=0.ckpt"], {"max_steps": 8}],
    *(
        ["check_places", kind, ["batch 1.1", "last 0", "epoch=0.ckpt"], limits]
        for limits in [{"limit_train_batches": 3, "limit_val_batches": 1}]
        for kind in ("indexed", "packed", "iterator", "drop-in workers")
    ),
    ["check_reloading", "packed", 1],
    ["check_reloading", "drop-in", 1],
    ["check_reloading", "drop-in", 2],
    ["check_same_as_torch"],
    ["check_user_sets_the_epoch"],
    ["check_monitored_metric"],
    *(["check_tuner", kind] for kind in ("indexed", "drop-in")),
    ["check_changes_between_epochs"],
    ["check_refusals"],
    ["check_fabric"],
]
TWO_RANKS = [
    *MAIN_KINDS,
    ["check_kind", "drop-in workers"],
    ["check_max_steps", "packed", 3],
    ["check_failure_of_two_ranks"],
    ["check_sigterm", "packed"],
    ["check_own_division"],
    ["check_prediction"],
    ["check_logged_mean"],
    *(["save_for_one_rank", kind] for kind in ("indexed", "packed")),
]


def run_job(folder, ranks, package, checks):
    installed(package.partition(".")[0])
    job = Path(__file__).with_name("lightning_job.py")
    command = [sys.executable, job, folder, str(ranks), package, *map(json.dumps, checks)]
    command = loopback_only(command) if ranks > 1 else command
    network = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    done = subprocess.run(command, env=ENVIRONMENT | network, cwd=folder, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_one_rank_resumes_in_mid_epoch_on_a_last_batch_and_at_an_end(request, tmp_path):
    """With --thorough, other loaders, save points and options must be exact or refused too."""
    more = ONE_RANK * request.config.getoption("thorough")
    run_job(tmp_path, 1, "lightning.pytorch", [*MAIN_KINDS, ["check_changed_lightning"], *more])


@pytest.mark.slow
def test_two_ranks_have_their_own_rows_and_resume_on_two_or_on_one(tmp_path):
    run_job(tmp_path, 2, "lightning.pytorch", TWO_RANKS)
    checks = [["check_from_two_ranks", kind] for kind in ("indexed", "packed")]
    run_job(tmp_path, 1, "pytorch_lightning", [*checks, ["check_sigterm", "drop-in"]])
