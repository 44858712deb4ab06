import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ENVIRONMENT, installed, optional

import dataworkers as dw


def packed(samples, rows=2, length=6, value=0, **options):
    causal_lm = optional("dataworkers.torch").causal_lm
    pack = dw.Pack(rows, length, "split", value=value)
    return list(dw.Loader(samples, batching=pack, transform=causal_lm, workers=0, **options))


def test_each_document_has_its_own_positions_and_no_label_across_its_edge():
    (batch,) = packed([np.array([1, 2, 3], np.uint16), np.array([4, 5], np.uint16)], value=9)
    assert {name: np.asarray(value).tolist() for name, value in batch.items()} == {
        "input_ids": [[1, 2, 3, 4, 5, 0], [0] * 6],
        "labels": [[-100, 2, 3, -100, 5, -100], [-100] * 6],
        "position_ids": [[0, 1, 2, 0, 1, 0], [0, 1, 2, 3, 4, 5]],
        "use_cache": False,
        "cu_seq_lens_q": [0, 3, 5, 6, 12],
        "cu_seq_lens_k": [0, 3, 5, 6, 12],
        "max_length_q": 6,
        "max_length_k": 6,
    }
    names = ("input_ids", "labels", "position_ids", "cu_seq_lens_q")
    assert [str(batch[name].dtype) for name in names] == ["torch.int64"] * 3 + ["torch.int32"]


def test_each_piece_of_a_split_document_begins_anew():
    (batch,) = packed([np.arange(1, 7)], length=3)
    assert batch["position_ids"].tolist() == [[0, 1, 2]] * 2
    assert batch["labels"].tolist() == [[-100, 2, 3], [-100, 5, 6]]


@pytest.mark.parametrize(
    "field",
    [
        {"labels": [1, -100, 3, 4]},
        {"completion_mask": [0, 0, 1, 1]},
        {"assistant_masks": np.array([True, False, True, True])},
    ],
)
def test_a_prompt_has_no_loss(field):
    (batch,) = packed([{"input_ids": [1, 2, 3, 4], "attention_mask": [1] * 4} | field], rows=1)
    assert batch["labels"].tolist() == [[-100, -100, 3, 4, -100, -100]]
    assert "attention_mask" not in batch


@pytest.mark.parametrize(
    ("sample", "options", "message"),
    [
        ({"tokens": [1, 2]}, {}, "needs 'input_ids'"),
        ({"input_ids": [1, 2], "loss_mask": [0, 1]}, {}, "would ignore 'loss_mask'"),
        ([0.5, 1.5], {}, "needs 'input_ids'"),
        ({"input_ids": [1, 2], "labels": 1}, {}, "needs 'labels'"),
        ([1, 2, 3, 4, 5, 6], {"batch_axes": 1}, "leave out batch_axes"),
    ],
)
def test_what_is_not_rows_of_tokens_is_refused(sample, options, message):
    with pytest.raises(ValueError, match=message):
        packed([sample] * 2, **options)


def test_a_batch_that_is_not_packed_is_refused():
    with pytest.raises(TypeError, match=r"batching=dw\.Pack"):
        optional("dataworkers.torch").causal_lm(np.ones((2, 2), int))


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_the_example_has_the_loss_of_single_chats_and_survives_a_kill(tmp_path):
    installed("accelerate", "transformers")
    environment = {name: value for name, value in ENVIRONMENT.items() if name != "HF_HUB_OFFLINE"}
    command = [sys.executable, Path(__file__).with_name("packed_chats_job.py"), tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
