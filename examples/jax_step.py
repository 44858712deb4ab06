"""A jitted JAX step that compiles once: `last="pad"` keeps one shape, and the mask hides filler."""

import jax
import jax.numpy as jnp
import numpy as np

import dataworkers as dw

rng = np.random.default_rng(0)
features = rng.standard_normal((1001, 8), np.float32)
labels = np.int32(features[:, 0] > features[:, 1])
compilations = 0


@jax.jit
def step(weights: jax.Array, x: jax.Array, y: jax.Array, mask: jax.Array) -> tuple[jax.Array, ...]:
    """The new weights, and how many real rows the old ones got right."""
    global compilations
    compilations += 1  # this line runs only while JAX traces

    def loss(weights: jax.Array) -> jax.Array:
        return jnp.mean(jax.nn.softplus((1 - 2 * y) * (x @ weights)), where=mask)

    return weights - jax.grad(loss)(weights), jnp.sum((x @ weights > 0) == y, where=mask)


device = jax.devices()[0]
loader = dw.Loader(dw.Arrays(features, labels), 64, shuffle=True, last="pad", device=device)
weights = jnp.zeros(8, device=device)
for epoch in range(3):
    correct = rows = 0
    for (x, y), info in loader.with_info():
        weights, right = step(weights, x, y, info.mask)
        correct, rows = correct + right, rows + info.mask.sum()
    print(f"epoch {epoch}: accuracy {correct / rows:.3f} on {rows} rows")
print(f"compilations: {compilations}")
