"""The drop-in against torch's own loader, and a resumed run against an uninterrupted one."""

import io
import itertools
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import examples, optional

torch = optional("torch")

from torch_layer import subjects  # noqa: E402
from torch_layer.subjects import draws, plain, seed_all  # noqa: E402

from dataworkers.torch.data import DataLoader  # noqa: E402

pytestmark = [pytest.mark.filterwarnings("ignore:This DataLoader will"), pytest.mark.timeout(300)]


@pytest.fixture(autouse=True, scope="module")
def brief_joins():
    """After an error, torch's iterator is in a cycle, and waits this long for each worker."""
    with mock.patch("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.2):
        yield


@st.composite
def setups(draw, datasets, orders):
    workers, length = draw(st.integers(0, 3)), draw(st.integers(1, 30))
    size = draw(st.sampled_from([None, 1, 2, 3, 4]))
    return {
        "dataset": draw(st.sampled_from(datasets)),
        "order": draw(st.sampled_from(orders)),
        "length": length,
        "bad": draw(st.sets(st.integers(0, length), max_size=2)),
        "generator": draw(st.booleans()),
        "options": {
            "batch_size": size,
            "drop_last": bool(size) and draw(st.booleans()),
            "num_workers": workers,
            "persistent_workers": workers > 0 and draw(st.booleans()),
            "prefetch_factor": draw(st.sampled_from([None, 1, 3])) if workers else None,
            "worker_init_fn": draw(st.sampled_from([None, subjects.seed_worker])),
            "collate_fn": draw(st.sampled_from([None, subjects.noisy_collate])) if size else None,
        },
    }


def build(kind, setup):
    length, bad, options = setup["length"], setup["bad"], dict(setup["options"])
    options["generator"] = torch.Generator().manual_seed(3) if setup["generator"] else None
    if setup["dataset"] == "stream":
        return kind(subjects.NoisyStream(length, bad), **options)
    if setup["dataset"] == "stateful stream":
        return kind(subjects.StatefulStream(length), **options)
    options |= {
        "sequential": {},
        "shuffled": {"shuffle": True},
        "weighted": {"sampler": torch.utils.data.WeightedRandomSampler([1] * length, length)},
        "eager": {"sampler": subjects.EagerSampler(length)},
        "lazy": {"sampler": subjects.LazySampler(length)},
        "stateful": {"sampler": subjects.StatefulSampler(length)},
    }[setup["order"]]
    return kind(subjects.Noisy(length, bad, own=setup["dataset"] == "own generator"), **options)


def steps(loader):
    batches = iter(loader)
    while True:
        try:
            yield plain(next(batches))
        except KeyError:
            yield "error"
        except StopIteration:
            return


@settings(max_examples=examples(80))
@given(
    setups(
        ["map", "own generator", "stream"], ["sequential", "shuffled", "weighted", "eager", "lazy"]
    ),
    st.lists(st.none() | st.integers(1, 4), min_size=2, max_size=3),
)
def test_the_batches_and_the_trainers_draws_are_torchs(setup, limits):
    if setup["dataset"] == "stream" and setup["options"]["persistent_workers"]:
        # How far torch's workers have read at a break depends on timing, once one has ended.
        setup["length"] += 300 * any(limits)
        limits = [limit or 2 for limit in limits] if any(limits) else limits

    def run(kind):
        seed_all(0)
        loader = build(kind, setup)
        epochs = [[(b, draws()) for b in itertools.islice(steps(loader), n)] for n in limits]
        return epochs, draws(), loader.generator and plain(loader.generator.get_state())

    assert run(DataLoader) == run(torch.utils.data.DataLoader)


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@settings(max_examples=examples(80))
@given(
    setups(
        ["map", "own generator", "stream", "stateful stream"],
        ["sequential", "shuffled", "weighted", "eager", "stateful"],
    ),
    st.sampled_from([1, 1, 3, None]),
    st.data(),
)
def test_a_resumed_run_is_the_uninterrupted_one(setup, every, data):
    options = setup["options"]
    # In the trainer's process, a replay cannot repeat the draws of the steps in between.
    is_replayed = setup["dataset"] == "stream" or (
        setup["dataset"] == "stateful stream" and every != 1
    )
    step = list if is_replayed and not options["num_workers"] else draws
    options["snapshot_every_n_steps"] = every

    def run(loader, first_epoch):
        """Each event, with the epoch that a state from after it resumes, and that state."""
        for epoch in range(first_epoch, 3):
            for batch in steps(loader):
                yield (batch, step()), epoch, stored(loader.state_dict())
            yield "end", epoch + 1, stored(loader.state_dict())

    seed_all(0)
    whole = list(run(build(DataLoader, setup), 0))
    # Twice, as a resumed run must save what the first would have.
    done = 0
    rest = whole
    for seed in (1, 2):
        cut = data.draw(st.integers(0, len(rest) - 1))
        _, epoch, state = rest[cut]
        done += cut + 1
        seed_all(seed)
        loader = build(DataLoader, setup)
        loader.load_state_dict(state)
        rest = list(run(loader, epoch))
        assert data_of(rest, setup) == data_of(whole[done:], setup)
        if not rest:
            break


def data_of(events, setup):
    """With workers, a state holds only those of the trainer's generators that the order uses."""
    has_workers = setup["options"]["num_workers"] > 0
    return [event[0] if has_workers and event != "end" else event for event, _, _ in events]
