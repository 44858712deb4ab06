"""Runs examples/packed_chats.py in the given folder, kills it in mid-run, and has it go on."""

import multiprocessing
import os
import runpy
import signal
import sys
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import Accelerator
from transformers import Trainer

import dataworkers as dw
from dataworkers.torch import causal_lm
from dataworkers.torch.data import integrate

EXAMPLE = Path(__file__).parents[2] / "examples" / "packed_chats.py"
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path(sys.argv[1])
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 32}


def run_example(name):
    sys.argv[1:] = [str(FOLDER / name), str(FOLDER / "model")]
    return runpy.run_path(str(EXAMPLE))


def be_killed():
    """The model is a small one with the real tokenizer, as checkpoints would take gigabytes."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    tokenizer.save_pretrained(FOLDER / "model")
    sizes = SMALL | {"vocab_size": len(tokenizer), "intermediate_size": 16}
    config = transformers.LlamaConfig(**sizes, attention_dropout=0.1)
    transformers.LlamaForCausalLM(config).save_pretrained(FOLDER / "model")
    training_step = Trainer.training_step

    def step_or_die(trainer, *arguments):
        if trainer.state.global_step == 10:
            os.kill(os.getpid(), signal.SIGKILL)
        return training_step(trainer, *arguments)

    Trainer.training_step = step_or_die
    run_example("killed")


def check_the_weights():
    """Returns the example's names."""
    earlier = FOLDER / "killed" / "checkpoint-8" / "trainer_state.json"
    saved_at = earlier.stat().st_mtime_ns
    resumed, whole = run_example("killed"), run_example("whole")
    assert earlier.stat().st_mtime_ns == saved_at
    weights = [names["trainer"].model.state_dict() for names in (resumed, whole)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    untrained = transformers.AutoModelForCausalLM.from_pretrained(FOLDER / "model")
    assert not torch.equal(untrained.lm_head.weight, weights[0]["lm_head.weight"])
    return whole


@torch.no_grad()
def check_the_loss(example):
    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype="float32")
    chats, total, count = example["chats"][:7], 0.0, 0
    for chat in chats:
        alone = {name: torch.tensor([ids]) for name, ids in example["tokenise"](chat).items()}
        answer = alone["labels"][alone["labels"] != -100]
        assert example["tokenizer"].decode(answer) == chat[-1]["content"] + "<|im_end|>\n"
        total, count = total + model(**alone).loss.item() * len(answer), count + len(answer)
    trainer = Trainer(model, transformers.TrainingArguments(FOLDER / "loss"))
    integrate(trainer)
    loader = example["packed"](chats)
    assert trainer.evaluate(loader)["eval_loss"] == pytest.approx(total / count, rel=1e-4)
    assert 1 < loader.stats().batches < len(chats) / 2


def check_that_models_which_leak_are_refused():
    def first_batch(kind, **sizes):
        integrate(accelerator := Accelerator(cpu=True))
        config = transformers.AutoConfig.for_model(kind, **SMALL | sizes)
        loader = dw.Loader([[1, 2, 3]] * 2, batching=dw.Pack(1, 8), transform=causal_lm, workers=0)
        model, loader = accelerator.prepare(
            transformers.AutoModelForCausalLM.from_config(config), loader
        )
        next(iter(loader))
        assert model.training

    torch.manual_seed(0)
    first_batch("gpt2")
    for kind in ("bloom", "mpt", "mamba"):
        with pytest.raises(ValueError, match="takes no position_ids"):
            first_batch(kind)
    with pytest.raises(ValueError, match="a trial changed"):  # Only its attention heeds them.
        first_batch("lfm2", num_key_value_heads=2, layer_types=["conv", "full_attention"])


victim = multiprocessing.get_context("fork").Process(target=be_killed)  # A fork imports nothing.
victim.start()
victim.join()
assert victim.exitcode == -signal.SIGKILL
check_the_loss(check_the_weights())
check_that_models_which_leak_are_refused()
