"""Fits a linear model in a plain `for batch in loader` loop."""

import numpy as np

import dataworkers as dw

rng = np.random.default_rng(0)
features = rng.normal(size=(10_000, 3))
targets = features @ [2.0, -1.0, 0.5] + rng.normal(0, 0.1, 10_000)

loader = dw.Loader(dw.Arrays(features, targets), batch_size=64, shuffle=True)
weights = np.zeros(3)
for epoch in range(3):
    for x, y in loader:
        weights -= 0.02 * x.T @ (x @ weights - y) / len(y)
    print(f"epoch {epoch}: weights {weights.round(2).tolist()}")
print(loader.stats())
