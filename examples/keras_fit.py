"""Keras 3's `model.fit`, fed by a loader. Choose Keras's back end with KERAS_BACKEND."""

import keras
import numpy as np

import dataworkers as dw
from dataworkers.keras import Dataset

rng = np.random.default_rng(0)
features = rng.standard_normal((1200, 8), np.float32)
labels = np.float32(features[:, 0] > features[:, 1])
train = dw.Loader(dw.Arrays(features[:1000], labels[:1000]), 32, shuffle=True)
validation = dw.Loader(dw.Arrays(features[1000:], labels[1000:]), 50)

model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1, "sigmoid")])
model.compile(keras.optimizers.SGD(1.0), "binary_crossentropy", metrics=["accuracy"])
history = model.fit(
    Dataset(train),
    validation_data=Dataset(validation),
    epochs=3,
    shuffle=False,  # the loader does that
    verbose=0,
)
for epoch, accuracy in enumerate(history.history["val_accuracy"]):
    print(f"epoch {epoch}: validation accuracy {accuracy:.3f}")
