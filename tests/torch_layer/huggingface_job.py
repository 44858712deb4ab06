"""Trains with Accelerate or the Trainer, and resumes checkpoints. Each rank writes what it saw."""

import json
import os
import sys
import warnings
from pathlib import Path

import torch
import torch.utils.data as stock
from accelerate import Accelerator, skip_first_batches
from accelerate.utils import set_seed

import dataworkers as dw
from dataworkers.torch.data import DataLoader, integrate

FOLDER, RANK = Path(sys.argv[2]), int(os.environ.get("RANK", 0))
WORLD = int(os.environ.get("WORLD_SIZE", 1))
ROWS, SIZE = 24, 4 // WORLD
FETCHED = FOLDER / f"fetched-{RANK}"


def sample(index, ours):
    if ours:
        with FETCHED.open("a") as file:
            print(dw.context().epoch, index, file=file)  # it raises outside our engine
    return {"index": index, "x": torch.rand(1)}


class Rows:
    def __init__(self, ours):
        self.ours = ours

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return sample(index, self.ours)


class Stream(stock.IterableDataset):
    def __init__(self, ours):
        self.ours = ours

    def __iter__(self):
        info = stock.get_worker_info()
        return (sample(n, self.ours) for n in range(info.id, ROWS, info.num_workers))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), []

    def forward(self, index, x):
        self.seen.append([index.tolist(), x.flatten().tolist(), torch.rand(1).item()])
        return {"loss": self.layer(x).square().mean()}


def recorded(run, *arguments, **named):
    FETCHED.write_text("")
    seen = run(*arguments, **named)
    fetched = [list(map(int, line.split())) for line in FETCHED.read_text().splitlines()]
    return {"seen": seen, "fetched": fetched}


def with_accelerate(dataset, workers, ours=True, resume=None, skips=False):
    set_seed(resume or 0)
    accelerator = Accelerator(cpu=True)
    if ours:
        integrate(accelerator)
    kind, shuffle = DataLoader if ours else stock.DataLoader, dataset is Rows
    model = Model()
    loader = accelerator.prepare(kind(dataset(ours), SIZE, shuffle, num_workers=workers))
    step, folder = resume or 0, FOLDER / f"{dataset.__name__}-{workers}"
    if resume:
        accelerator.load_state(folder / str(resume))
    for _ in range(step // 6, 3):
        for batch in skip_first_batches(loader, step % 6) if skips and step == resume else loader:
            model(**batch)
            step += 1
            if ours and not resume:
                accelerator.save_state(folder / str(step))
    accelerator.wait_for_everyone()
    return model.seen


def with_trainer(dataset, workers, ours=True, resume=None):
    from transformers import Trainer, TrainingArguments

    folder = FOLDER / f"{dataset.__name__}-{workers}"
    arguments = TrainingArguments(
        str(folder),
        use_cpu=True,
        per_device_train_batch_size=SIZE,
        gradient_accumulation_steps=2,
        max_steps=9,
        save_strategy="steps" if ours and not resume else "no",
        save_steps=1,
        dataloader_num_workers=workers,
        dataloader_pin_memory=False,
        disable_tqdm=True,
    )
    trainer = Trainer(model := Model(), arguments, train_dataset=dataset(ours))
    if ours:
        integrate(trainer)
    trainer.train(resume and str(folder / f"checkpoint-{resume // 2}"))
    trainer.accelerator.wait_for_everyone()
    return model.seen


def main():
    warnings.filterwarnings("error", module="dataworkers")
    run = {"accelerate": with_accelerate, "trainer": with_trainer}[sys.argv[1]]
    results = {}
    for dataset, workers in ((Rows, 0), (Rows, 2), (Stream, 2)):
        runs = results[f"{dataset.__name__}-{workers}"] = {}
        runs["torch"] = recorded(run, dataset, workers, ours=False)
        runs["whole"] = recorded(run, dataset, workers)
        for step in (6, 10):
            runs[str(step)] = recorded(run, dataset, workers, resume=step)
        if run is with_accelerate:
            runs["9"] = recorded(run, dataset, workers, resume=9, skips=True)
    if run is with_accelerate:
        list(Accelerator(cpu=True).prepare(dw.Loader(range(4), name="unsharded")))
        list(dw.Loader(range(4), shard="auto" if WORLD > 1 else None, name="sharded"))
    (FOLDER / f"{RANK}.json").write_text(json.dumps(results))


main()
