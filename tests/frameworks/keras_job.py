"""Fits from each kind of loader, and prints the rows that each epoch trained and validated on."""

import json

import keras
import numpy as np
import pytest
import torch

import dataworkers as dw
from dataworkers.keras import Dataset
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
dataset = torch.utils.data.TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
sums = fit(DataLoader(dataset, 4, shuffle=True, num_workers=2), DataLoader(dataset, 4))
loaders = [Dataset(dw.Loader(dw.Arrays(x, y), 4, shuffle=True)) for _ in range(2)]
with pytest.raises(ValueError, match="shuffle=False"):
    loaders[0][2]
with pytest.raises(ValueError, match="filler"):
    Dataset(dw.Loader(x, 16, last="pad"))[0]
print(json.dumps(sums + fit(*loaders)))
