"""Runs under Lightning that are compared with their resumes. Each rank makes every check.

As a program it takes a folder, a number of ranks, a package and the names of checks.
"""

import importlib
import json
import logging
import os
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import dataworkers as dw
from dataworkers.torch.data import DataLoader

ROWS, VALIDATION_ROWS, EPOCHS = 20, 7, 3


class Noisy:
    """Row i is i plus a draw from torch's global generator."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index + torch.rand(()).item() / 2


class Stream(torch.utils.data.IterableDataset):
    epoch = 0

    def __iter__(self):
        return ((row + self.epoch) % ROWS for row in range(ROWS))


class FailsOnce(Noisy):
    def __getitem__(self, index):
        if index == ROWS:
            raise ValueError("a bad row")
        return index


class Subclass(DataLoader):
    def __len__(self):
        return len(self.batch_sampler)

    def state_dict(self):
        return {"inner": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["inner"])


def write_corpus(folder):
    """Files of unequal length, so that one rank runs out before the other."""
    for number, documents in enumerate(np.array_split(np.arange(ROWS).reshape(-1, 2), [1, 5, 6])):
        lines = [json.dumps({"ids": ids}) + "\n" for ids in documents.tolist()]
        (folder / f"{number}.jsonl").write_text("".join(lines))


def tokens_of(record):
    return np.array(record["ids"])


def packed(job):
    shards = dw.Shards(str(job.folder / "*.jsonl"), dw.formats.jsonl)
    return dw.Loader(shards, batching=dw.Pack(1, 4), map=tokens_of, shuffle=8, workers=0)


LOADERS = {
    "indexed": lambda job: dw.Loader(np.arange(ROWS), job.size, shuffle=True),
    "packed": packed,
    "stream": lambda job: dw.Loader(
        lambda: iter(range(ROWS)), job.size, shuffle=8, last="drop", workers=0
    ),
    "iterator": lambda job: dw.Loader(iter(range(100)), job.size, workers=0),
    "skips": lambda job: dw.Loader(
        FailsOnce(ROWS + 1), job.size, shuffle=True, max_skips=1, workers=0
    ),
    "drop-in": lambda job: DataLoader(Noisy(ROWS), job.size, shuffle=True),
    "drop-in workers": lambda job: DataLoader(
        Noisy(ROWS), job.size, shuffle=True, num_workers=1, persistent_workers=True
    ),
    "drop-in stream": lambda job: DataLoader(Stream(), job.size),
    "subclass": lambda job: Subclass(Noisy(ROWS), job.size, shuffle=True),
    "torch": lambda job: torch.utils.data.DataLoader(Noisy(ROWS), job.size, shuffle=True),
    "pair": lambda job: [LOADERS["indexed"](job), dw.Loader(np.arange(8), job.size, shuffle=True)],
}


def values_of(batch):
    if isinstance(batch, dw.Packed):
        return batch.values[batch.segments > 0].tolist()
    return torch.cat(batch).tolist() if isinstance(batch, list) else batch.tolist()


def model_class(lightning):
    class Model(lightning.LightningModule):
        """It logs its hooks, and calls `visit` with the name of each place that it comes to."""

        def __init__(self, make_loaders, visit):
            super().__init__()
            self.layer = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(1, 1))
            self.make_loaders, self.visit, self.events = make_loaders, visit, []

        def note(self, name, *details):
            self.events.append([name, self.current_epoch, self.global_step, *details])

        def train_dataloader(self):
            return self.make_loaders[0]()

        def val_dataloader(self):
            return self.make_loaders[1]()

        def on_train_start(self):
            torch.rand(1)

        def on_train_epoch_start(self):
            self.visit(self, f"start {self.current_epoch}")
            self.note("start")

        def training_step(self, batch, index):
            loss = self.layer(torch.ones(4, 1)).square().mean()
            self.visit(self, f"step {self.current_epoch}.{index}")
            self.note("train", index, values_of(batch))
            self.log("loss", loss, batch_size=1)
            return loss

        def on_train_batch_end(self, outputs, batch, index):
            self.visit(self, f"batch {self.current_epoch}.{index}")
            if self.trainer.is_last_batch:
                self.visit(self, f"last {self.current_epoch}")

        def on_validation_start(self):
            self.validated = []

        def validation_step(self, batch, index):
            self.validated += values_of(batch)
            if not self.trainer.sanity_checking:
                self.visit(self, f"validating {self.current_epoch}.{index}")

        def on_validation_end(self):
            if not self.trainer.sanity_checking:
                self.note("validation", self.validated)
                self.visit(self, f"validated {self.current_epoch}.{self.global_step}")

        def on_train_epoch_end(self):
            self.note("end")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    return Model


class Job:
    def __init__(self, folder, ranks=1, package="lightning.pytorch"):
        self.folder, self.ranks, self.size = Path(folder), ranks, 4 // ranks
        self.rank = int(os.environ.get("LOCAL_RANK", 0))
        if not self.rank:  # The others are started later.
            write_corpus(self.folder)
        self.lightning = importlib.import_module(package)
        self.model_class = model_class(self.lightning)
        for name in ("lightning", "lightning.pytorch", "pytorch_lightning", "lightning_fabric"):
            logging.getLogger(name).setLevel(logging.ERROR)

    def trainer(self, **options):
        defaults = {"max_epochs": EPOCHS, "accumulate_grad_batches": 2}
        return self.lightning.Trainer(
            accelerator="cpu",
            devices=self.ranks,
            default_root_dir=self.folder,
            enable_checkpointing="callbacks" in options,
            enable_progress_bar=False,
            enable_model_summary=False,
            logger=False,
            **defaults | options,
        )

    def model(self, kind, visit=None):
        def validation():
            if kind in ("indexed", "packed", "stream", "skips", "iterator", "pair"):
                return dw.Loader(np.arange(VALIDATION_ROWS), 3, shuffle=True, workers=0)
            same = torch.utils.data.DataLoader if kind == "torch" else DataLoader
            has_workers = "workers" in kind
            options = {"num_workers": int(has_workers), "persistent_workers": has_workers}
            return same(Noisy(VALIDATION_ROWS), 3, **options)

        def visit_all(model, place):
            loader = model.trainer.train_dataloader
            if place.startswith("start") and kind == "stream":
                loader.set_epoch(model.current_epoch)  # This is a habit from torch's samplers.
            if visit is not None:
                visit(model, place)

        return self.model_class((lambda: LOADERS[kind](self), validation), visit_all)

    def run(self, kind, resume=None, visit=None, **options):
        """A resume has another seed, so that only the checkpoint can make it right."""
        torch.manual_seed(100 * self.rank + (resume is not None))
        model = self.model(kind, visit)
        self.latest = self.trainer(**options)
        self.latest.fit(model, ckpt_path=resume and self.folder / resume)
        return model.events

    def gathered(self, value):
        values = [value] * self.ranks
        if self.ranks > 1:
            torch.distributed.all_gather_object(values, value)
        return values

    def check_resumes(self, kind, places, **options):
        """Save at each place and at each epoch's end, and give the unbroken run's events."""
        seen = {}

        def save(model, place):
            if place in places:
                seen[place] = len(model.events)
                model.trainer.save_checkpoint(self.folder / place)

        default = self.lightning.callbacks.ModelCheckpoint(
            self.folder, "{epoch}", save_top_k=-1, enable_version_counter=False,
            save_on_train_epoch_end=True,
        )  # fmt: skip
        whole = self.run(kind, visit=save, callbacks=[default], **options)
        ends = [n + 1 for n, event in enumerate(whole) if event[0] == "end"]
        seen |= {f"epoch={epoch}.ckpt": count for epoch, count in enumerate(ends)}
        for place in places:
            assert_equal(self.run(kind, place, **options), whole[seen[place] :], kind, place)
        return whole

    def check_rows(self, events):
        """Each epoch has every row once, in an order of its own, and so has each validation."""
        ranks = self.gathered(events)
        orders = [rows_of(ranks, "train", epoch) for epoch in range(EPOCHS)]
        assert [sorted(order) for order in orders] == [list(range(ROWS))] * EPOCHS
        assert len(set(map(tuple, orders))) == EPOCHS
        assert set(rows_of(ranks, "validation", 1)) == set(range(VALIDATION_ROWS))
        return rows_of(ranks, "validation", 1)


def rows_of(ranks, name, epoch):
    return [int(x) for events in ranks for e in events if e[:2] == [name, epoch] for x in e[-1]]


def assert_equal(resumed, whole, *context):
    assert resumed == whole, f"{context}:\n{json.dumps(resumed)}\n{json.dumps(whole)}"


def check_kind(job, kind):
    places = ["batch 1.1", "last 0", "epoch=0.ckpt"]
    validated = job.check_rows(job.check_resumes(kind, places))
    assert kind.startswith("drop-in") or len(validated) == VALIDATION_ROWS


def check_max_steps(job, kind, steps=4):
    """The first run stops within its second epoch, and the resumed one may go further."""
    options = {"max_epochs": 2, "limit_val_batches": 0}
    whole = job.run(kind, max_steps=100, **options)
    saver = job.lightning.callbacks.ModelCheckpoint(
        job.folder, "stopped", enable_version_counter=False
    )
    first = job.run(kind, max_steps=steps, callbacks=[saver], **options)
    job.latest.save_checkpoint(job.folder / "after fit")
    for name in ("stopped.ckpt", "after fit"):
        assert_equal(first[:-1] + job.run(kind, name, max_steps=100, **options), whole, kind, name)


def check_failure(job, kind, failing="step 1.2", **options):
    def fail(model, place):
        if place == failing:
            seen.extend(model.events)
            raise ZeroDivisionError

    seen, whole = [], job.run(kind, **options)
    saver = job.lightning.callbacks.OnExceptionCheckpoint(job.folder, f"{failing} {kind}")
    with pytest.raises(ZeroDivisionError):
        job.run(kind, visit=fail, callbacks=[saver], **options)
    assert_equal(job.run(kind, f"{failing} {kind}.ckpt", **options), whole[len(seen) :], kind)


def check_sigterm(job, kind):
    def stop(model, place):
        if place == "batch 1.1":
            seen.extend(model.events)
            if job.ranks == 1:
                signal.raise_signal(signal.SIGTERM)
            else:  # A real signal would reach the other rank at any point of its step.
                model.trainer._signal_connector.received_sigterm = True

    seen, whole = [], job.run(kind)
    saver = job.lightning.callbacks.OnExceptionCheckpoint(job.folder, f"terminated {job.ranks}")
    with pytest.raises(SystemExit):
        job.run(kind, visit=stop, callbacks=[saver])
    assert_equal(job.run(kind, f"terminated {job.ranks}.ckpt"), whole[len(seen) :], kind)


def check_failure_of_two_ranks(job):
    """Only rank 0's state is saved then, which is enough for an indexed source."""
    check_failure(job, "indexed")
    with pytest.raises(dw.StateError, match="only rank 0's is saved"):
        check_failure(job, "packed")


def check_changes_between_epochs(job):
    def forget(checkpoint):
        del checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]

    def resume(loader):
        model.events.clear()
        job.trainer(max_epochs=2).fit(model, loader, ckpt_path=job.folder / "epoch=0.ckpt")
        return rows_of([model.events], "train", 1)

    model = job.model("drop-in")
    job.check_resumes("drop-in", [], max_epochs=1)
    assert resume(DataLoader(Noisy(ROWS), 7)) == list(range(ROWS))
    with pytest.raises(dw.StateError, match=r"(?s)length.*on_load_checkpoint"):
        resume(DataLoader(Noisy(8), job.size))
    model.on_load_checkpoint = forget
    loader, fresh = (LOADERS["indexed"](job) for _ in range(2))
    fresh.set_epoch(1)
    assert resume(loader) == np.concatenate(list(fresh)).tolist()


def check_own_division(job):
    for shard, count in [(None, ROWS), ("auto", ROWS // 2), ((1 - job.rank, 2), ROWS // 2)]:
        model = job.model("indexed")
        loader = dw.Loader(np.arange(ROWS), 2, shard=shard, last="drop", workers=0)
        job.trainer(max_epochs=1, use_distributed_sampler=False).fit(model, loader)
        assert len(set(rows_of([model.events], "train", 0))) == count


def check_prediction(job):
    model = job.model("indexed")
    model.predict_step = values_of
    batches = job.trainer().predict(model, dw.Loader(np.arange(7), 3, workers=0))
    assert sorted(x for rank in job.gathered(batches) for b in rank for x in b) == list(range(7))


def check_logged_mean(job):
    """The ranks have 5 and 4 rows, which are no whole batches."""

    def step(batch, *_):
        mean, options = batch.float().mean(), {"on_step": True, "on_epoch": True}
        model.log("mean", mean, batch_size=len(batch), sync_dist=True, **options)

    model = job.model("indexed")
    model.validation_step = step
    (logged,) = job.trainer().validate(model, dw.Loader(np.arange(9), 4, workers=0), verbose=False)
    assert logged["mean_epoch"] == pytest.approx(4)


def check_places(job, kind, places, options):
    job.check_resumes(kind, places, **options)


def check_reloading(job, kind, every):
    places = ["batch 1.1", "last 0", "epoch=0.ckpt", "epoch=1.ckpt"]
    job.check_rows(job.check_resumes(kind, places, reload_dataloaders_every_n_epochs=every))


def check_cut_validation(job, kind):
    check_failure(job, kind, "validating 0.1")


def check_same_as_torch(job):
    for options in ({}, {"reload_dataloaders_every_n_epochs": 1}):
        assert_equal(job.run("drop-in", **options), job.run("torch", **options))


def check_user_sets_the_epoch(job):
    """The first iterator of a resumed run must come after the hook, as the unbroken run's does."""

    def set_epoch(model, place):
        if place.startswith("start"):
            model.trainer.train_dataloader.dataset.epoch = model.current_epoch

    saver = job.lightning.callbacks.ModelCheckpoint(job.folder, "shifted-{epoch}", save_top_k=-1)
    whole = job.run("drop-in stream", visit=set_epoch, callbacks=[saver])
    resumed = job.run("drop-in stream", "shifted-epoch=0.ckpt", set_epoch)
    assert rows_of([resumed], "train", 1)[0] == 1
    assert_equal(resumed, [event for event in whole if event[1] > 0])


def check_plain_states(job, kind):
    """Earlier releases left the saving to Lightning, which keeps the loader's own state."""

    def unhook(model, place):
        vars(model.trainer.strategy).pop("save_checkpoint", None)

    every = {"dirpath": job.folder / kind, "save_top_k": -1}
    kinds = job.lightning.callbacks
    savers = [
        kinds.ModelCheckpoint(filename="{step}", every_n_train_steps=1, **every),
        kinds.ModelCheckpoint(filename="{epoch}", **every),
    ]
    options = {"limit_val_batches": 0, "accumulate_grad_batches": 1}
    whole = job.run(kind, visit=unhook, callbacks=savers, **options)
    for name, count in [("step=2", 3), ("step=5", 6), ("epoch=0", 7)]:
        assert_equal(job.run(kind, f"{kind}/{name}.ckpt", **options), whole[count:], kind, name)


def check_monitored_metric(job):
    """The hooks that end the saved epoch run with no batch before them."""
    job.check_resumes("indexed", ["last 0"])
    stopper = job.lightning.callbacks.EarlyStopping("loss", patience=9)
    assert job.run("indexed", "last 0", callbacks=[stopper])[-1][:2] == ["end", EPOCHS - 1]


def check_tuner(job, kind):
    model, trainer = job.model(kind), job.trainer()
    make = DataLoader if kind == "drop-in" else dw.Loader
    model.lr, model.batch_size = 0.01, 4
    model.make_loaders = (
        lambda: make(np.arange(ROWS), model.batch_size, shuffle=True),
        model.make_loaders[1],
    )
    tuner = job.lightning.tuner.Tuner(trainer)
    tuner.lr_find(model, num_training=2, update_attr=False)
    tuner.scale_batch_size(model, max_trials=2)
    model.events.clear()
    trainer.fit(model)
    job.check_rows(model.events)


def check_refusals(job):
    job.check_resumes("pair", ["batch 0.1"], max_epochs=1)
    with pytest.raises(dw.StateError, match=r"2 training loaders, but this run has 1"):
        job.run("indexed", "batch 0.1")
    unsized = [LOADERS["stream"](job), LOADERS["stream"](job)]
    with pytest.raises(dw.StateError, match="which of several training loaders have ended"):
        job.trainer().fit(job.model("pair"), unsized, ckpt_path=job.folder / "batch 0.1")
    model = job.model("indexed")
    model.training_step = lambda dataloader_iter: None
    with pytest.raises(dw.StateError, match="how far a dataloader_iter has got"):
        job.trainer().fit(model, ckpt_path=job.folder / "batch 0.1")

    job.run("torch", visit=saving_at("batch 0.1", job.folder / "no states"), max_epochs=1)
    with pytest.raises(dw.StateError, match="has no loader's state"):
        job.run("drop-in", "no states", max_epochs=1)


def check_changed_lightning(job):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job.lightning, "__version__", "3.0.0")
        with pytest.raises(RuntimeError, match=r"Lightning 3\.0\.0 has other loops.*use Lightning"):
            job.run("drop-in")
    trainer = job.trainer()
    del trainer.fit_loop.epoch_loop._skip_next_val
    with pytest.raises(RuntimeError, match="has no _skip_next_val"):
        trainer.fit(job.model("indexed"))


def check_fabric(job):
    fabric = importlib.import_module("lightning").Fabric(accelerator="cpu", devices=1)
    loader = DataLoader(range(16), 4, num_workers=2)
    rows = [row for batch in fabric.setup_dataloaders(loader) for row in batch.tolist()]
    assert (rows, loader.stats().rows) == (list(range(16)), 16)


def saving_at(wanted, path):
    return lambda model, place: place == wanted and model.trainer.save_checkpoint(path)


def save_for_one_rank(job, kind):
    events = job.run(kind, visit=saving_at("batch 0.1", job.folder / f"two {kind}"), max_epochs=1)
    rows = rows_of(job.gathered(events[:3]), "train", 0)
    (job.folder / f"{kind} {job.rank}.rows").write_text(json.dumps(rows))


def check_from_two_ranks(job, kind):
    before = json.loads((job.folder / f"{kind} 0.rows").read_text())
    after = rows_of([job.run(kind, f"two {kind}", max_epochs=1)], "train", 0)
    assert before and after and sorted(before + after) == list(range(ROWS))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module=".*lightning")
    warnings.filterwarnings("error", "the state was saved")
    job = Job(sys.argv[1], int(sys.argv[2]), sys.argv[3])
    for name, *arguments in map(json.loads, sys.argv[4:]):
        print(name, *arguments, file=sys.stderr, flush=True)
        globals()[name](job, *arguments)
