import json

import pytest
from support import installed, run_script

SCRIPT = """
    import json, keras
    from dataworkers.keras import Dataset

    class Noted(Dataset):
        def __getitem__(self, step):
            batch = super().__getitem__(step)
            seen.append(batch[1].tolist())
            return batch

    def last_orders(evaluations, initial_epoch):
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", run_eagerly=True)
        arrays = dw.Arrays(np.zeros((8, 1), "f"), np.arange(8, dtype="f"))
        dataset = Noted(dw.Loader(arrays, 8, shuffle=True, workers=0))
        for _ in range(evaluations):
            model.evaluate(dataset, verbose=0)
        model.fit(dataset, initial_epoch=initial_epoch, epochs=4, shuffle=False, verbose=0)
        return seen[-2:]

    seen = []
    print(json.dumps([last_orders(*case) for case in [(0, 0), (1, 0), (0, 2), (1, 2), (3, 2)]]))
"""


@pytest.mark.slow
@pytest.mark.timeout(120)
def test_an_evaluate_before_a_resumed_fit_changes_no_order():
    installed("jax", "keras")
    done = run_script(SCRIPT, timeout=100)
    assert not done.returncode, done.stderr
    whole, *others = json.loads(done.stdout.splitlines()[-1])
    assert whole[0] != whole[1]
    assert others == [whole] * 4
