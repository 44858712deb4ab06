"""Trains with a traced `transform`, and then serves from its export, which needs only NumPy."""

import runpy
import tempfile

import numpy as np

import dataworkers as dw

rng = np.random.default_rng(0)
readings = rng.lognormal(0, 1, (5000, 4)).astype(np.float32)
labels = np.float32(readings[:, 0] > readings[:, 1])
centre, scale = np.log(readings).mean(0), np.log(readings).std(0)


def preprocess(x: np.ndarray) -> np.ndarray:
    return np.clip((np.log(x) - centre) / scale, -3, 3)


features = dw.trace(preprocess, readings[:8]).optimize()
print(features)

transform = dw.trace(lambda x, y: (features(x), y), readings[:8], labels[:8]).optimize()
weights = np.zeros(4, np.float32)
for x, y in dw.Loader(dw.Arrays(readings, labels), 50, shuffle=True, transform=transform):
    weights -= x.T @ (1 / (1 + np.exp(-x @ weights)) - y) / 50

model = dw.trace(lambda x: features(x) @ weights, readings[:8])
with tempfile.TemporaryDirectory() as folder:
    model.export(f"{folder}/serving.py")
    scores = runpy.run_path(f"{folder}/serving.py")["forward"](readings)
print(f"served accuracy {np.mean((scores > 0) == labels):.3f}")
print("the same as in training:", np.array_equal(scores, features(readings) @ weights))
