"""The kinds of lifecycle that the soak runs. Each module has `run(rng, troubles)`."""
