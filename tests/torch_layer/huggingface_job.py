"""Trains with Accelerate or the Trainer, and resumes checkpoints. Each rank writes what it saw."""

import functools
import gc
import itertools
import json
import os
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torch.utils.data as stock
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate import skip_first_batches as skip  # a name that no search of modules would find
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
        for batch in skip(loader, step % 6) if skips and step == resume else loader:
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
        report_to="none",
    )
    trainer = Trainer(model := Model(), arguments, train_dataset=dataset(ours))
    if ours:
        integrate(trainer)
    trainer.train(resume and str(folder / f"checkpoint-{resume // 2}"))
    trainer.accelerator.wait_for_everyone()
    return model.seen


# Corners, with no workers so that they are quick. Each raises if it fails.

CORNERS = {"accelerate": [], "trainer": []}


def corner(library, worlds=(1, 2)):
    return lambda check: CORNERS[library].append(check) if WORLD in worlds else None


class Epochs(stock.IterableDataset):
    """Its rows tell which epoch it has been given."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return ({"index": 100 * self.epoch + n, "x": torch.ones(1)} for n in range(ROWS))


class Understated(Epochs):
    def __len__(self):
        return ROWS - 8


def prepared(*datasets, seed=0, **config):
    set_seed(seed)
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**config))
    integrate(accelerator)
    loaders = [DataLoader(each, SIZE, isinstance(each, range)) for each in datasets]
    return accelerator, *(accelerator.prepare_data_loader(data_loader=each) for each in loaders)


def rows(batches):
    return [(each["index"] if isinstance(each, dict) else each).tolist() for each in batches]


def saving(accelerator, loader, folder, step):
    """The rows that follow that step, in its epoch and in the next."""
    rest = []
    for number, batch in enumerate(loader, 1):
        rest += [batch] * (number > step)
        if number == step:
            accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    return [rows(rest), rows(loader)]


@corner("accelerate")
def every_way_to_shard_resumes(folder):
    ways = ["split_batches", "use_seedable_sampler", "use_stateful_dataloader"]
    cases = [(range(ROWS - 1), {way: True}) for way in ways]
    cases += [(range(ROWS), {"dispatch_batches": True})]
    cases += [(Epochs(), {}), (Epochs(), {"dispatch_batches": False})]
    for (dataset, config), is_last in itertools.product(cases, (False, True)):
        accelerator, loader = prepared(dataset, **config)
        step = len(rows(loader)) if is_last else 2
        expected = saving(accelerator, loader, folder, step)
        accelerator, loader = prepared(dataset, seed=1, **config)
        accelerator.load_state(folder)
        assert [rows(skip(loader, step)), rows(loader)] == expected, (dataset, config, step)
        accelerator.wait_for_everyone()


@corner("accelerate", worlds=[2])
def a_process_with_fewer_batches_waits_for_the_next_epoch(folder):
    expected = saving(*prepared(range(10), even_batches=False), folder, 2)
    accelerator, loader = prepared(range(10), even_batches=False)
    accelerator.load_state(folder)
    assert [rows(loader), rows(loader)] == expected


@corner("accelerate")
def metrics_and_accumulation_see_the_end_of_a_resumed_epoch(folder):
    saving(*prepared(range(ROWS - 1)), folder, 4)
    accelerator, loader = prepared(range(ROWS - 1))
    accelerator.load_state(folder)
    state = accelerator.gradient_state
    ends = [(len(accelerator.gather_for_metrics(each)), state.end_of_dataloader) for each in loader]
    assert ends == [(4, False), (3, True)]


@corner("accelerate")
def a_stream_may_end_within_what_is_skipped(folder):
    _, loader = prepared(Epochs())
    assert [len(rows(skip(loader, 7))), len(rows(skip(loader, 2))), len(rows(loader))] == [0, 4, 6]


@corner("accelerate", worlds=[1])
def an_evaluation_that_was_left_does_not_go_on_unnoticed(folder):
    accelerator, loader, evaluation = prepared(range(ROWS), Epochs())
    first = rows([next(iter(evaluation))])
    saving(accelerator, loader, folder, 2)
    accelerator.load_state(folder)
    rows(loader)
    with pytest.warns(UserWarning, match="loader 1 had been left after 1"):
        rows(evaluation)
    accelerator.load_state(folder)
    rows(loader)
    assert rows(skip(evaluation, 0))[:1] == first


@corner("accelerate", worlds=[1])
def a_place_that_is_not_used_is_reported(folder):
    saving(*prepared(range(ROWS)), folder, 2)
    with pytest.warns(UserWarning, match="only 0 are prepared"):
        prepared()[0].load_state(folder)
    with pytest.raises(dw.StateError, match="dispatch_batches=False"):
        prepared(range(ROWS), dispatch_batches=True)[0].load_state(folder)


def trained(folder, dataset, resume=None, hooks=None, methods=None, trial=None, **changes):
    """The rows of each batch. A hook is given the Trainer."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    arguments = {
        "use_cpu": True,
        "per_device_train_batch_size": SIZE,
        "gradient_accumulation_steps": 2,
        "max_steps": 7,
        "save_strategy": "no" if resume else "steps",
        "save_steps": 1,
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
        "report_to": "none",
    }
    arguments = TrainingArguments(str(folder), **arguments | changes)
    trainer = type("Own", (Trainer,), methods or {})(Model(), arguments, train_dataset=dataset)
    trainer.add_callback(callback := TrainerCallback())

    def call(hook, *_, **__):
        hook(trainer)

    for event, hook in (hooks or {}).items():
        setattr(callback, event, functools.partial(call, hook))
    integrate(trainer)
    gc.freeze()  # each run collects garbage, which would take most of its time
    if trial:
        trainer.create_accelerator_and_postprocess()  # as a hyperparameter search does
    trainer.train(resume and str(folder / f"checkpoint-{resume}"))
    trainer.accelerator.wait_for_everyone()
    return [index for index, *_ in trainer.model.seen]


def check_resumes(folder, dataset, steps, **named):
    whole = trained(folder, dataset, **named)
    for step in steps:
        assert trained(folder, dataset, step, **named) == whole[2 * step :], step


@corner("trainer", worlds=[2])
def a_sharded_stream_has_no_length(folder):
    check_resumes(folder, Epochs(), [4], accelerator_config={"dispatch_batches": False})


@corner("trainer", worlds=[1])
def a_stream_may_be_longer_than_its_length(folder):
    check_resumes(folder, Understated(), [2, 3, 4])


@corner("trainer", worlds=[1])
def a_checkpoint_may_come_between_a_fetch_and_its_step(folder):
    hooks = {"on_pre_optimizer_step": lambda own: own._save_checkpoint(own.model, None)}
    for dataset in (Rows(False), Epochs()):
        whole = trained(folder, dataset, hooks=hooks, save_strategy="no")
        for step in (2, 3):
            assert trained(folder, dataset, step) == whole[2 * step :], (dataset, step)


@corner("trainer", worlds=[1])
def a_callback_may_make_another_loader(folder):
    hooks = {"on_step_end": lambda own: own.get_train_dataloader()}
    check_resumes(folder, Epochs(), [4], hooks=hooks)


@corner("trainer", worlds=[1])
def a_callback_may_look_at_a_batch(folder):
    hooks = {"on_train_begin": lambda own: next(iter(own.callback_handler.train_dataloader))}
    check_resumes(folder, Epochs(), [4], hooks=hooks)


@corner("trainer", worlds=[1])
def a_callback_may_end_epochs(folder):
    def end(own):
        own.control.should_epoch_stop = own.state.global_step % 2 == 0

    check_resumes(folder, Epochs(), [2, 3], hooks={"on_step_end": end})


@corner("trainer", worlds=[1])
def a_subclass_does_not_skip_again(folder):
    methods = {"get_resumed_dataloader": lambda _, loader, n: itertools.islice(loader, n, None)}
    check_resumes(folder, Rows(False), [1], methods=methods)


@corner("trainer", worlds=[1])
def a_trial_has_another_accelerator(folder):
    check_resumes(folder, Epochs(), [4], trial=True, save_total_limit=4)


@corner("trainer", worlds=[1])
def other_arguments_are_reported(folder):
    whole = trained(folder, Rows(False), max_steps=2)
    with pytest.warns(UserWarning, match="0 batches are to be skipped"):
        again = trained(folder, Rows(False), 1, gradient_accumulation_steps=6, max_steps=2)
    assert len(again) == 6
    with pytest.raises(dw.StateError, match="ignore_data_skip"):
        trained(folder, Understated(), 1)
    trained(folder := folder / "only", Rows(False), max_steps=1, save_only_model=True)
    with pytest.warns(UserWarning, match="holds no state"):
        assert trained(folder, Rows(False), 1, max_steps=2) == whole[2:]


def failed_corners(library):
    failures = {}
    for check in CORNERS[library]:
        try:
            check(FOLDER / check.__name__)
        except (Exception, pytest.fail.Exception):
            if WORLD > 1:  # the other process may be waiting for this one
                raise
            failures[check.__name__] = traceback.format_exc(-3)
    return failures


def main():
    warnings.filterwarnings("error", module="dataworkers")
    run = {"accelerate": with_accelerate, "trainer": with_trainer}[sys.argv[1]]
    results = {"failures": failed_corners(sys.argv[1])}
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


if __name__ == "__main__":
    main()
