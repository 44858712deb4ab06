"""Fine-tunes a small chat model on packed chats, with a loss on the answers alone.

    python examples/packed_chats.py run [MODEL]

Kill it at any moment, and run it again: it reaches the same weights. It needs `transformers` and
`accelerate`, and downloads a model of 270 MB.
"""

import calendar
import keyword
import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import dataworkers as dw
from dataworkers.torch import causal_lm
from dataworkers.torch.data import integrate

folder = Path(sys.argv[1])
name = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
chats = [
    [{"role": "user", "content": f"Spell {word}"}, {"role": "assistant", "content": "-".join(word)}]
    for word in calendar.month_name[1:] + calendar.day_name[:] + keyword.kwlist
]


def tokenise(chat: list[dict[str, str]]) -> dict[str, list[int]]:
    prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True, return_dict=False)
    tokens = tokenizer.apply_chat_template(chat, return_dict=False)
    return {"input_ids": tokens, "labels": [-100] * len(prompt) + tokens[len(prompt) :]}


def packed(chats: list[list[dict[str, str]]], shuffle: bool = False) -> dw.Loader:
    pack = dw.Pack(rows=2, length=160)
    return dw.Loader(chats, map=tokenise, batching=pack, transform=causal_lm, shuffle=shuffle)


trainer = Trainer(
    AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
    TrainingArguments(folder, max_steps=12, save_steps=4, save_total_limit=2, learning_rate=1e-4),
    train_dataset=packed(chats[8:], shuffle=True),
    eval_dataset=packed(chats[:8]),
)
integrate(trainer)
# The Trainer writes this file last, so a checkpoint that has it is whole.
saved = sorted(
    folder.glob("checkpoint-*/trainer_state.json"), key=lambda file: file.stat().st_mtime
)
trainer.train(str(saved[-1].parent) if saved else None)
print(f"loss on the answers of held-out chats: {trainer.evaluate()['eval_loss']:.4f}")
