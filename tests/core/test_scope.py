import numpy as np
import pytest
from support import KINDS, Items, rows, source_of

import dataworkers as dw


def draw(_=None):
    return dw.rng().random()


@pytest.mark.parametrize("kind", ["indexed", "chunks", "stream"])
def test_no_draw_repeats_and_a_rerun_repeats_them_all(kind):
    def draws(workers):
        found = []
        for rank in range(2):
            loader = dw.Loader(
                source_of(kind, 24, draw),
                4,
                map=lambda item: (item, np.full_like(item, draw())),
                transform=lambda batch: [*batch[0], *batch[1], draw(), draw()],
                shard=(rank, 2),
                last="keep",
                workers=workers,
            )
            found += [value for _ in range(3) for batch in loader for value in batch]
        return found

    found = draws(4)
    assert len(set(found)) == len(found) == 3 * (2 * 24 + 2 * 6)
    assert found == draws(0)


def test_an_items_draws_do_not_depend_on_batch_size_or_world_size():
    whole = rows(dw.Loader(Items(12, draw), 5, shuffle=True))
    assert list(dw.Loader(Items(12, draw), shuffle=True, shard=(1, 3))) == whole[1::3]
    assert rows(dw.Loader(Items(12, draw), 5, shuffle=True, max_skips=1)) == whole
    assert rows(dw.Loader(Items(12, draw), 5, shuffle=True, seed=1)) != whole


def test_an_index_that_a_sampler_repeats_gets_new_draws():
    assert len(set(dw.Loader(Items(1, draw), sampler=[0, 0, 0]))) == 3


def test_a_fetchers_draws_differ_by_worker_and_call():
    loader = dw.Loader(dw.Fetcher(lambda *_: dw.rng().random(1)), 100, workers=4)
    assert len(set(loader.get())) == 100


@pytest.mark.parametrize("kind", KINDS)
def test_context_names_the_epoch_item_and_worker(kind):
    def where(_):
        context = dw.context()
        return [context.epoch, -1 if context.index is None else context.index, context.worker_id]

    loader = dw.Loader(source_of(kind, 3, where), 3, workers=1)
    loader.epoch = 5
    assert loader.get().tolist() == [[5, -1 if kind == "fetcher" else n, 0] for n in range(3)]


def test_a_loader_inside_user_code_leaves_the_outer_scope_alone():
    def nested(index):
        list(dw.Loader(Items(2, draw), workers=0))
        return dw.context().index

    assert list(dw.Loader(Items(3, nested), workers=0)) == [0, 1, 2]


@pytest.mark.parametrize("function", [dw.rng, dw.context])
def test_outside_a_worker_they_say_so(function):
    list(dw.Loader(range(2), workers=0))
    with pytest.raises(RuntimeError, match="only in code that a loader calls"):
        function()
