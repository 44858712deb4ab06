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
from unittest import mock

import numpy as np
import pytest
import torch
import torch.utils.data as stock
from accelerate import Accelerator, DataLoaderConfiguration, ParallelismConfig, PartialState
from accelerate import skip_first_batches as skip  # a name that no search of modules would find
from accelerate.utils import gather_object, set_seed

import dataworkers as dw
from dataworkers.torch import causal_lm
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
def an_evaluation_that_was_left_begins_anew(folder):
    accelerator, loader, evaluation = prepared(range(ROWS), Epochs())
    first = rows([next(iter(evaluation))])
    saving(accelerator, loader, folder, 2)
    accelerator.load_state(folder)
    assert rows(evaluation)[:1] == first


@corner("accelerate", worlds=[1])
def a_break_that_no_backward_explains_is_refused(folder):
    accelerator, _, evaluation = prepared(range(ROWS), Epochs())
    first = rows([next(iter(evaluation))])
    accelerator.save_state(folder)
    accelerator.load_state(folder)
    with pytest.raises(dw.StateError, match="loader 1 had been left after 1"):
        rows(evaluation)
    accelerator.load_state(folder)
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
    with pytest.raises(dw.StateError, match="0 batches are to be skipped"):
        trained(folder, Rows(False), 1, gradient_accumulation_steps=6, max_steps=2)
    with pytest.raises(dw.StateError, match="ignore_data_skip"):
        trained(folder, Understated(), 1)
    trained(folder := folder / "only", Rows(False), max_steps=1, save_only_model=True)
    with pytest.warns(UserWarning, match="holds no state"):
        assert trained(folder, Rows(False), 1, max_steps=2) == whole[2:]


# Each kind of loader, with gradient accumulation and an evaluation, saved at each kind of place.

TRAINED, HELD_OUT = 39, 11  # Neither divides into whole steps.


def numbered(index):
    return {"index": index, "x": torch.tensor([index / 8])}


def document(index):
    return {"index": np.full(1 + index % 3, index), "x": np.full(1 + index % 3, index / 8, "f4")}


def packed_fields(batch):
    return {
        "index": np.where(batch.positions == 0, batch.values["index"], -1),
        "x": batch.values["x"],
    }


def read_numbers(path):
    return map(int, Path(path).read_text().split())


def loader_of(kind, count, shuffle=False):
    """Its batches have each row's number once in "index", with -1 for what is no row."""
    if kind == "indexed":
        return dw.Loader(range(count), SIZE, map=numbered, shuffle=shuffle, workers=0)
    if kind == "drop-in":
        return DataLoader([numbered(n) for n in range(count)], SIZE, shuffle)
    options = {"shuffle": 5 * shuffle or False, "workers": 0}
    if kind == "stream":
        return dw.Loader(lambda: iter(range(count)), SIZE, map=numbered, last="even", **options)
    files = [FOLDER / f"corpus-{count}-{shard}.txt" for shard in range(3)]
    for shard, file in enumerate(files):
        if RANK == 0 and not file.exists():
            file.write_text(" ".join(map(str, range(shard, count, 3))))
    PartialState(cpu=True).wait_for_everyone()
    pack = dw.Pack(SIZE, 4, value={"index": -1})
    corpus = dw.Shards([str(file) for file in files], read_numbers)
    return dw.Loader(corpus, map=document, batching=pack, transform=packed_fields, **options)


class Learner(torch.nn.Module):
    """It predicts each row's "index", and notes the rows and a draw of each training batch."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

    def forward(self, index, x, return_loss=True):
        if self.training:
            self.seen.append([index.flatten().tolist(), torch.rand(1).item()])
        return {"loss": (self.weight - x).square().mean(), "index": index}


def real(numbers):
    return [number for number in np.ravel(numbers).tolist() if number >= 0]


def check_each_row_once(kind, batches):
    numbers = gather_object([n for index, _ in batches for n in real(index)])
    assert set(numbers) == set(range(TRAINED)), kind
    # Accelerate fills the drop-in's last step with repeated rows, and so does last="even".
    assert len(numbers) == TRAINED or kind in ("drop-in", "stream"), kind


def accelerate_run(kind, folder, resume=None):
    """Two epochs. Returns the training batches, the evaluations, the weight and the checkpoints."""
    set_seed(1 + bool(resume))
    integrate(accelerator := Accelerator(cpu=True, gradient_accumulation_steps=2))
    learner = Learner()
    validation, loader, model, optimizer = accelerator.prepare(
        loader_of(kind, HELD_OUT),
        loader_of(kind, TRAINED, shuffle=True),
        learner,
        torch.optim.SGD(learner.parameters(), 0.1, momentum=0.5),
    )
    first_epoch, done, evaluations, saved = 0, 0, [], []

    def save(epoch, step):
        if not resume:
            accelerator.save_state(folder / f"{epoch}-{step}")
            saved.append((epoch, step, len(learner.seen), len(evaluations)))

    if resume:
        first_epoch, done = resume
        accelerator.load_state(folder / f"{first_epoch}-{done}")
    for epoch in range(first_epoch, 2):
        model.train()
        for step, batch in enumerate(skip(loader, done) if done else loader, done + 1):
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
            if step == 2:
                next(iter(validation))  # This loop is left, as by a `break`.
            if step == 2 or accelerator.gradient_state.end_of_dataloader:
                save(epoch, step)
        done = 0
        gathered = [accelerator.gather_for_metrics(batch["index"]) for batch in validation]
        evaluations.append(real(torch.cat(gathered)))
        save(epoch + 1, 0)
    accelerator.wait_for_everyone()
    return learner.seen, evaluations, learner.weight.item(), saved


def each_kind(library, kinds=("indexed", "packed", "stream", "drop-in")):
    """Without --thorough, only the first kind is tried."""

    def add(check):
        for kind in kinds if "--thorough" in sys.argv else kinds[:1]:
            CORNERS[library].append(case := functools.partial(check, kind))
            case.__name__ = f"{check.__name__}-{kind}"

    return add


@each_kind("accelerate")
def every_place_resumes(kind, folder):
    seen, evaluations, weight, saved = accelerate_run(kind, folder)
    assert len(saved) == 6
    steps = saved[2][2]
    check_each_row_once(kind, seen[:steps])
    check_each_row_once(kind, seen[steps:])
    assert [index for index, _ in seen[:steps]] != [index for index, _ in seen[steps:]]
    assert [sorted(each) for each in evaluations] == [list(range(HELD_OUT))] * 2
    for epoch, step, trained_on, evaluated in saved[:5]:
        resumed = accelerate_run(kind, folder, (epoch, step))
        assert resumed[:3] == (seen[trained_on:], evaluations[evaluated:], weight), (epoch, step)


def trainer_of(folder, train=None, evaluation=None, methods=None, model=None, **changes):
    from transformers import Trainer, TrainingArguments

    arguments = {
        "use_cpu": True,
        "per_device_train_batch_size": SIZE,
        "per_device_eval_batch_size": 3,  # A dw.Loader has its own size.
        "gradient_accumulation_steps": 2,
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
        "report_to": "none",
    }
    arguments = TrainingArguments(str(folder), **arguments | changes)
    kind = type("Own", (Trainer,), methods or {})
    trainer = kind(model or Learner(), arguments, train_dataset=train, eval_dataset=evaluation)
    integrate(trainer)
    gc.freeze()
    return trainer


def trainer_run(kind, folder, resume=None, **changes):
    """Returns the training batches, the evaluations, the weight, and the batches by each step."""
    from transformers import TrainerCallback

    loaders = [loader_of(kind, TRAINED, shuffle=True), loader_of(kind, HELD_OUT)]
    data = [loader.dataset if kind == "drop-in" else loader for loader in loaders]
    trainer = trainer_of(folder, *data, max_steps=11, eval_strategy="epoch", **changes)
    callback, taken = TrainerCallback(), {}
    callback.on_step_end = lambda _, state, *__, **___: taken.update(
        {state.global_step: len(trainer.model.seen)}
    )
    trainer.add_callback(callback)
    trainer.train(resume and str(folder / f"checkpoint-{resume}"))
    trainer.accelerator.wait_for_everyone()
    logs = trainer.state.log_history
    evaluations = [
        (log["step"], log["epoch"], log["eval_loss"]) for log in logs if "eval_loss" in log
    ]
    return trainer.model.seen, evaluations, trainer.model.weight.item(), taken


@each_kind("trainer")
def every_checkpoint_resumes(kind, folder):
    seen, evaluations, weight, taken = trainer_run(kind, folder / "steps", save_steps=1)
    first, second = (step for step, *_ in evaluations[:2])  # the ends of epochs
    check_each_row_once(kind, seen[: taken[first]])
    check_each_row_once(kind, seen[taken[first] : taken[second]])
    trainer_run(kind, folder / "epoch", save_strategy="epoch")
    for name, step in (("steps", first + 1), ("steps", first), ("epoch", first)):
        resumed = trainer_run(kind, folder / name, step, save_strategy="no")
        assert resumed[:3] == (seen[taken[step] :], evaluations, weight), (name, step)


@each_kind("trainer", ("indexed", "packed", "stream"))
def each_row_is_predicted_once(kind, folder):
    result = trainer_of(folder).predict(loader_of(kind, HELD_OUT))
    numbers = real(result.predictions)
    assert (numbers if kind == "indexed" else sorted(numbers)) == list(range(HELD_OUT))
    if kind != "packed":
        expected = np.mean((np.arange(HELD_OUT) / 8) ** 2)
        assert result.metrics["test_loss"] == pytest.approx(expected)


@corner("trainer", worlds=[2])
def a_rank_with_only_filler_adds_no_loss(folder):
    from transformers import GPT2Config, GPT2LMHeadModel

    def loader():  # One rank runs out before the other.
        options = {"batching": dw.Pack(1, 6), "transform": causal_lm, "workers": 0}
        return dw.Loader([tokens.numpy() for tokens in documents], **options)

    documents = [torch.arange(n, n + length) for n, length in enumerate([6, 2, 5, 3, 4])]
    set_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1))
    trainer = trainer_of(folder, loader(), model=model, max_steps=4, gradient_accumulation_steps=1)
    trainer.train()
    loss = trainer.evaluate(loader())["eval_loss"]
    sums = [model(each[None], labels=each[None]).loss * (len(each) - 1) for each in documents]
    assert loss == pytest.approx(sum(sums).item() / 15, rel=1e-5)


@corner("trainer")
def a_subclass_may_return_a_loader(folder):
    methods = {"get_train_dataloader": lambda _: loader_of("indexed", TRAINED, shuffle=True)}
    runs = [trainer_of(folder, methods=methods, num_train_epochs=1, save_steps=2) for _ in "ab"]
    runs[0].train()
    runs[0].accelerator.wait_for_everyone()
    runs[1].args.save_strategy = "no"
    runs[1].train(str(folder / "checkpoint-2"))
    check_each_row_once("indexed", runs[0].model.seen)
    assert runs[1].model.seen == runs[0].model.seen[4:]


@corner("trainer", worlds=[1])
def a_callback_may_end_a_loaders_epochs(folder):
    def end(own):
        own.control.should_epoch_stop = own.state.global_step % 2 == 0

    def make():
        return dw.Loader(lambda: iter(range(ROWS)), SIZE, map=numbered, shuffle=9, workers=0)

    whole = trained(folder, make(), hooks={"on_step_end": end})
    for step in (2, 3):
        assert trained(folder, make(), step, hooks={"on_step_end": end}) == whole[2 * step :]


@corner("trainer", worlds=[1])
def the_end_of_the_saved_epoch_may_stop_the_run(folder):
    def stop(own):
        own.control.should_training_stop = True

    assert len(trained(folder, Rows(False), hooks={"on_epoch_end": stop})) == 6
    assert trained(folder, Rows(False), 3, hooks={"on_epoch_end": stop}) == []


@corner("trainer", worlds=[1])
def what_the_trainer_cannot_run_exactly_is_refused(folder):
    methods = {"get_train_dataloader": lambda _: stock.DataLoader(Rows(False))}
    with pytest.raises(TypeError, match="hold no place in the data"):
        trainer_of(folder, methods=methods).train()
    both = loader_of("indexed", ROWS)
    with pytest.raises(ValueError, match="make a second loader"):
        trainer_of(folder, both, both, eval_strategy="steps", eval_steps=1).train()
    bare = dw.Loader(range(ROWS), map=document, batching=dw.Pack(2, 4), workers=0)
    with pytest.raises(TypeError, match="causal_lm"):
        trainer_of(folder, bare, max_steps=1).train()


class AroundALoader(stock.IterableDataset):
    def __iter__(self):
        return iter(dw.Loader(range(ROWS), map=numbered, shard="auto", workers=0))


@corner("trainer", worlds=[2])
def a_ranks_rows_are_not_divided_again(folder):
    config = {"dispatch_batches": False}
    with pytest.raises(ValueError, match="divide those again"):
        trainer_of(folder, AroundALoader(), max_steps=2, accelerator_config=config).train()


def training_on(kind, **config):
    integrate(
        accelerator := Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**config))
    )
    return accelerator, accelerator.prepare(loader_of(kind, ROWS, shuffle=True))


def train(accelerator, batches, folder=None, save_at=None, every=1):
    """The rows of these batches. There is a `backward` for `every` so many."""
    seen = []
    for step, batch in enumerate(batches, 1):
        seen += rows([batch])
        if step % every == 0:
            accelerator.backward(torch.zeros((), requires_grad=True))
        if step == save_at:
            accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    return seen


@each_kind("accelerate", ("indexed", "drop-in"))
def a_loop_that_skips_by_itself_is_refused(kind, folder):
    for step in (2, 4, 6):  # with more batches left, with fewer, and with none
        accelerator, loader = training_on(kind)
        train(accelerator, loader, folder, step)
        accelerator.load_state(folder)
        with pytest.raises(dw.StateError, match=rf"skip_first_batches\(loader, {step}\)"):
            train(accelerator, itertools.islice(loader, step, None))
            train(accelerator, loader)
        accelerator.wait_for_everyone()
    accelerator, loader = training_on(kind)
    whole = train(accelerator, loader, folder, 3, every=3)
    accelerator.load_state(folder)
    assert train(accelerator, loader, every=3) == whole[3:]


@each_kind("accelerate", ("indexed", "drop-in"))
def after_a_last_batch_the_loop_may_count_either_epoch(kind, folder):
    def run(first, save_in=None):
        accelerator, loader = training_on(kind)
        if save_in is None:
            accelerator.load_state(folder)
        seen = []
        for epoch in range(first, 4):
            seen += train(accelerator, loader, folder, 6 if epoch == save_in else None)
        return seen

    for first, saved in ((0, 0), (1, 2)):
        rest = run(first, saved)[6 * (saved - first + 1) :]
        assert run(saved) == run(saved + 1) == rest, (first, saved)


@each_kind("accelerate", ("indexed", "drop-in"))
def only_the_loader_that_trained_goes_on_after_a_break(kind, folder):
    accelerator, validation = training_on(kind)
    loader = accelerator.prepare(loader_of(kind, ROWS))
    begun = train(accelerator, itertools.islice(loader, 2))
    next(iter(validation))
    accelerator.save_state(folder)
    whole = rows(loader)
    accelerator.wait_for_everyone()
    accelerator.load_state(folder)
    assert len(rows(validation)) == len(whole)
    assert begun + train(accelerator, loader) == whole


@each_kind("accelerate", ("indexed", "drop-in"))
def a_look_at_a_batch_after_the_load_is_refused(kind, folder):
    accelerator, loader = training_on(kind)
    train(accelerator, loader, folder, 2)
    accelerator.load_state(folder)
    next(iter(loader))
    with pytest.raises(dw.StateError, match="a look at one batch"):
        rows(loader)


@corner("accelerate")
def a_loader_skips_and_takes_epochs(_):
    accelerator, loader = training_on("indexed")
    first, second = rows(loader), rows(loader)
    loader.set_epoch(0)
    assert rows(skip(loader, 2)) == first[2:] != second[2:]
    assert accelerator.prepare(loader) is accelerator.prepare(loader.loader) is loader


@corner("accelerate")
def uneven_batches_are_gathered(_):
    accelerator = training_on("indexed")[0]
    for last in (None, "pad"):
        tensors, objects, with_filler = [], [], []
        for batch in accelerator.prepare(dw.Loader(range(7), SIZE, last=last, workers=0)):
            tensors += accelerator.gather_for_metrics({"n": batch})["n"].tolist()
            objects += accelerator.gather_for_metrics(list(map(str, batch.tolist())))
            with_filler += accelerator.gather(batch).tolist()
        assert tensors == list(map(int, objects)) == with_filler[:7] == list(range(7))
        assert len(with_filler) == (8 if last else 7)


@corner("accelerate", worlds=[1])
def the_read_ahead_loses_no_batch(_):
    accelerator = training_on("indexed")[0]
    loader = accelerator.prepare(dw.Loader(iter(range(6)), 2, workers=0))
    assert rows([next(iter(loader))]) + rows(loader) == [[0, 1], [2, 3], [4, 5]]
    failing = accelerator.prepare(dw.Loader(range(4), 1, map=lambda n: 6 // (2 - n), workers=0))
    batches = iter(failing)
    assert rows([next(batches), next(batches)]) == [[3], [6]]
    with pytest.raises(ZeroDivisionError):
        next(batches)


@corner("accelerate", worlds=[1])
def a_state_of_the_first_release_loads(folder):
    expected = saving(*prepared(range(ROWS)), folder, 2)
    state = torch.load(file := folder / "dataworkers_0_rank_0.bin")
    keys = ("processes", "dispatch_batches", "iteration", "steps", "was_left", "sampler_seed")
    torch.save({key: state[key] for key in (*keys, "loader")}, file)
    accelerator, loader = prepared(range(ROWS), seed=1)
    accelerator.load_state(folder)
    assert [rows(loader), rows(loader)] == expected


@corner("accelerate", worlds=[1])
def what_accelerate_cannot_run_exactly_is_refused(_):
    accelerator = Accelerator(cpu=True)
    with pytest.raises(ValueError, match=r"would replace this loader.*integrate"):
        accelerator.prepare(DataLoader(range(4)))
    accelerator.prepare(stock.DataLoader(range(4)))
    with pytest.raises(ValueError, match="call integrate before"):
        integrate(accelerator)
    with pytest.raises(TypeError, match="Accelerator or a Trainer"):
        integrate("accelerator")
    with pytest.raises(TypeError, match=r"needs the Trainer of transformers.*has no"):
        integrate(type("Older", (), {"accelerator": accelerator})())
    with pytest.raises(ValueError, match="cannot serve split_batches"):
        training_on("indexed", split_batches=True)
    # DeepSpeed is not installed, so only its configuration stands in for it.
    config = ParallelismConfig(sp_size=2, sp_backend="deepspeed")
    accelerator = Accelerator(cpu=True)
    with (
        mock.patch.object(accelerator.state, "parallelism_config", config),
        pytest.raises(ValueError, match="Ulysses"),
    ):
        integrate(accelerator)


@corner("accelerate", worlds=[1])
def skipped_batches_are_not_fetched(_):
    accelerator, loader = prepared(range(ROWS))
    assert len(rows(accelerator.skip_first_batches(loader, 5))) == 1
    assert loader.stats().fetched_rows == SIZE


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
    (FOLDER / f"{RANK}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
