"""Runs the fits that its argument names, and prints what they saw. Keras picks a back end once."""

import json
import sys
import tempfile

import keras
import numpy as np
import pytest
import torch

import dataworkers as dw
from dataworkers.keras import Dataset, place_in_fit
from dataworkers.torch import DataLoader


def fit(train, validation):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", lambda y, p: 0 * p, metrics=[RowsSeen()])
    history = model.fit(train, validation_data=validation, epochs=3, verbose=0, shuffle=False)
    return history.history["rows"] + history.history["val_rows"]


class RowsSeen(keras.metrics.Sum):
    def __init__(self):
        super().__init__(name="rows")

    def update_state(self, labels, predictions, sample_weight=None):
        super().update_state(labels)


x = np.zeros((10, 1), np.float32)
y = np.float32(4 ** np.arange(10))  # so that their sum tells how often each one came


def rows():
    """The sum of the rows that each epoch trained and validated on, for each kind of loader."""
    dataset = torch.utils.data.TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
    sums = fit(DataLoader(dataset, 4, shuffle=True, num_workers=2), DataLoader(dataset, 4))
    loaders = [Dataset(dw.Loader(dw.Arrays(x, y), 4, shuffle=True)) for _ in range(2)]
    with pytest.raises(ValueError, match="shuffle=False"):
        loaders[0][2]
    with pytest.raises(ValueError, match="filler"):
        Dataset(dw.Loader(x, 16, last="pad"))[0]
    return sums + fit(*loaders)


class Noted(Dataset):
    """Notes which of the loader's epochs each whole pass was, going by the order of its rows."""

    def __init__(self):
        self.loader = dw.Loader(dw.Arrays(x, y), 5, shuffle=True, workers=0)
        super().__init__(self.loader)
        self.epochs, self.places, self.order = [], [], []

    def __getitem__(self, step):
        batch = super().__getitem__(step)
        self.order[5 * step :] = batch[1].tolist()
        if step == 1:
            self.epochs.append(ORDERS.index(self.order))
        return batch

    def on_epoch_begin(self):
        if place := place_in_fit(self):
            self.places.append([place.passes, place.first, place.resumed])
        super().on_epoch_begin()


reference = dw.Loader(y, 5, shuffle=True, workers=0)
ORDERS = [np.concatenate(list(reference)).tolist() for _ in range(20)]


def new_model():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", lambda y, p: 0 * p)
    return model


def epochs_of(model, train, validation=None, epochs=7, **options):
    """The loaders' epochs that one fit trained and validated on."""
    datasets = [train] if validation in (None, train) else [train, validation]
    for dataset in datasets:
        dataset.epochs, dataset.places = [], []
    model.fit(train, validation_data=validation, epochs=epochs, verbose=0, shuffle=False, **options)
    return [dataset.epochs for dataset in datasets]


def backed_up(folder):
    def interrupt(epoch, logs):
        if epoch == 5:
            raise InterruptedError

    def run(*callbacks):
        backup = keras.callbacks.BackupAndRestore(folder)
        return epochs_of(new_model(), Noted(), Noted(), callbacks=[backup, *callbacks])

    with pytest.raises(InterruptedError):
        run(keras.callbacks.LambdaCallback(on_epoch_begin=interrupt))
    return run()


def orders():
    seen = {}
    model, both = new_model(), (Noted(), Noted())
    seen["plain"] = epochs_of(model, *both)
    seen["same datasets"] = epochs_of(model, *both, initial_epoch=5)
    seen["places"] = [dataset.places for dataset in both]
    seen["same datasets again"] = epochs_of(model, *both, initial_epoch=5)
    seen["second plain"] = epochs_of(model, *both, epochs=2)
    seen["second plain, continued"] = epochs_of(model, *both, initial_epoch=2, epochs=3)
    seen["new model"] = epochs_of(new_model(), Noted(), Noted(), initial_epoch=5)
    seen["no validation"] = epochs_of(new_model(), Noted(), initial_epoch=5)
    seen["second epoch"] = epochs_of(new_model(), Noted(), initial_epoch=1, epochs=3)
    seen["built model"] = epochs_of(model, Noted(), Noted(), initial_epoch=5)
    with tempfile.TemporaryDirectory() as folder:
        seen["backup"] = backed_up(folder)

    train = Noted()
    train.loader.set_epoch(6)
    seen["set by hand"] = epochs_of(model, train, initial_epoch=5)
    train = Noted()
    sets_epoch = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, logs: train.loader.set_epoch(epoch)
    )
    seen["set by callback"] = epochs_of(new_model(), train, initial_epoch=5, callbacks=[sets_epoch])

    def peeked():
        dataset = Noted()
        next(iter(dataset.loader))
        return [dataset]

    pairs = {}
    for name, datasets, options in [
        ("every third", lambda: [Noted(), Noted()], {"validation_freq": 3}),
        ("listed", lambda: [Noted(), Noted()], {"validation_freq": [1, 4, 6]}),
        ("one for both", lambda: [Noted()] * 2, {}),
        ("half passes", lambda: [Noted()], {"steps_per_epoch": 1}),
        ("peeked", peeked, {}),
    ]:
        pairs[name] = [
            epochs_of(new_model(), *datasets(), initial_epoch=n, **options) for n in (0, 4)
        ]
    return seen | {"whole and resumed": pairs}


print(json.dumps({"rows": rows, "orders": orders}[sys.argv[1]]()))
