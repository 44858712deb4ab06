"""Fits and validates, then resumes from three checkpoints. Each rank writes the batches it saw."""

import json
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import dataworkers.torch.data


class DataLoader(dataworkers.torch.data.DataLoader):
    def __iter__(self):
        return super().__iter__()

    def load_state_dict(self, state):
        super().load_state_dict(state)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(1, 1))
        self.trained, self.validated = [], []

    def training_step(self, batch):
        self.trained.append([self.current_epoch, batch.tolist()])
        return self.layer(batch[:, None].float()).square().mean()

    def validation_step(self, batch):
        self.validated += batch.tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(getattr(torch.utils.data.get_worker_info(), "id", 0), 16, 2))


def run(folder, devices, seed, resume=None, limit=None, stream=False):
    lightning.seed_everything(seed)
    every = {"save_top_k": -1, "dirpath": folder, "auto_insert_metric_name": False}
    savers = [
        ModelCheckpoint(filename="step-{step}", every_n_train_steps=1, **every),
        ModelCheckpoint(filename="epoch-{epoch}", every_n_epochs=1, **every),
    ]
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        max_epochs=3,
        limit_train_batches=limit,
        callbacks=[] if resume else savers,
        enable_checkpointing=not resume,
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
    )
    model, validation = Model(), DataLoader(range(10), 2, num_workers=1)
    generator = torch.Generator().manual_seed(seed) if sys.argv[-1] == "generator" else None
    train = DataLoader(range(16), 4 // devices, shuffle=True, num_workers=2, generator=generator)
    train = DataLoader(Stream(), 2, num_workers=2) if stream else train
    trainer.fit(model, train, validation, ckpt_path=resume and folder / f"{resume}.ckpt")
    assert type(trainer.train_dataloader) is DataLoader
    model.validated.clear()
    trainer.validate(model, validation, verbose=False)
    return trainer.global_rank, {"trained": model.trained, "validated": model.validated}


def with_fabric():
    fabric = lightning.Fabric(accelerator="cpu", devices=1)
    loader = DataLoader(range(16), 4, num_workers=2)
    rows = [row for batch in fabric.setup_dataloaders(loader) for row in batch.tolist()]
    return [rows, loader.stats().rows]


if __name__ == "__main__":
    folder, devices = Path(sys.argv[1]), int(sys.argv[2])
    rank, whole = run(folder, devices, 0)
    # Lightning's DistributedSampler takes its seed from seed_everything.
    runs = {name: run(folder, devices, 2 - devices, name)[1] for name in sys.argv[3:-1]}
    if devices == 1:
        runs["limited"] = run(folder / "limited", 1, 0, limit=3)[1]
        runs["limited, resumed"] = run(folder / "limited", 1, 1, "step-3", limit=3)[1]
        runs["stream"] = run(folder / "stream", 1, 0, stream=True)[1]
        runs["stream, resumed"] = run(folder / "stream", 1, 1, "step-3", stream=True)[1]
        runs["fabric"] = with_fabric()
    (folder / f"{rank}.json").write_text(json.dumps({"whole": whole, **runs}))
