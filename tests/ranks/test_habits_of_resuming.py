"""What people do around a resume is exact or refused, in a `Loader` and in the drop-in."""

import itertools
import random
import warnings

import pytest
from libraries import tar_shards
from support import optional, rows, through_json

import dataworkers as dw


@pytest.fixture(params=["Loader", "DataLoader"])
def kind(request):
    return dw.Loader if request.param == "Loader" else optional("dataworkers.torch").DataLoader


def state_after(loader, steps):
    batches = iter(loader)
    for _ in range(steps):
        next(batches)
    return through_json(loader.state_dict())


class Shuffling:
    def __init__(self):
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 20

    def __iter__(self):
        return iter(order_in(self.epoch))


def order_in(epoch):
    return random.Random(epoch).sample(range(20), 20)


def test_a_resume_after_another_random_split_is_refused(kind):
    torch = optional("torch")

    def make(seed):
        generator = torch.Generator().manual_seed(seed)
        return kind(torch.utils.data.random_split(range(1000), [800, 200], generator)[0], 10)

    state = state_after(make(0), 3)
    with pytest.raises(dw.StateError, match=r"dataset\.indices differs.*seed any split"):
        make(1).load_state_dict(state)
    resumed = make(0)
    resumed.load_state_dict(state)
    assert rows(resumed) == rows(make(0))[30:]


def test_a_restart_that_sets_the_samplers_epoch_runs_that_epoch(kind):
    sampler = Shuffling()
    loader = kind(range(20), 4, sampler=sampler)
    for epoch in (5, 6, 2):
        sampler.set_epoch(epoch)
        assert len(loader) == 5
        assert rows(loader) == order_in(epoch)


def test_a_look_at_one_batch_does_not_give_up_the_loaded_epoch(kind):
    state, resumed = state_after(kind(range(20), 4), 2), kind(range(20), 4)
    resumed.load_state_dict(state)
    next(iter(resumed))
    with pytest.raises(dw.StateError, match="load the state after that look"):
        list(resumed)
    resumed.load_state_dict(state)
    assert rows(resumed) == list(range(8, 20))


def test_a_loop_that_breaks_after_one_loaded_batch_is_no_look(kind):
    resumed = kind(range(20), 4)
    resumed.load_state_dict(state_after(kind(range(20), 4), 2))
    assert [next(iter(resumed)).tolist()[0] for _ in range(2)] == [8, 0]


@pytest.mark.parametrize("steps", [None, 2])
def test_detshuffle_goes_on_with_the_order_of_its_epoch(kind, steps, tmp_path):
    wds, paths = optional("webdataset"), tar_shards(tmp_path, 2, 20)

    def make():
        stages = wds.SimpleShardList(paths), wds.tarfile_to_samples(), wds.detshuffle(20, 20)
        return kind(wds.DataPipeline(*stages, wds.map(lambda sample: int(sample["cls"]))), 4)

    whole, saved, resumed = make(), make(), make()
    orders = [rows(whole) for _ in range(3)]
    assert rows(saved) == orders[0] != orders[1]
    resumed.load_state_dict(state_after(saved, steps) if steps else saved.state_dict())
    assert [rows(resumed), rows(resumed)] == [orders[1][4 * (steps or 0) :], orders[2]]


class OwnIterator:
    def __init__(self):
        self.count = 0

    def __iter__(self):
        self.count = 0
        return self

    def __next__(self):
        if self.count == 20:
            raise StopIteration
        self.count += 1
        return self.count - 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.mark.parametrize("steps", [1, 3, 5])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_is_its_own_iterator_gives_the_rest(kind, workers, steps):
    bases = () if kind is dw.Loader else (optional("torch.utils.data").IterableDataset,)
    options = {"workers" if kind is dw.Loader else "num_workers": workers}

    def make():
        return kind(type("Stream", (OwnIterator, *bases), {})(), 4, **options)

    resumed = make()
    resumed.load_state_dict(state_after(make(), steps))
    assert rows(resumed) == list(range(4 * steps, 20))
    assert rows(resumed) == list(range(20))


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize(
    ("batch_size", "options", "stop"),
    [(4, {}, 20), (6, {"num_workers": 1}, 20), (6, {"drop_last": True}, 18)],
)
def test_a_sampler_that_is_its_own_iterator_gives_the_rest(batch_size, options, stop, steps):
    kind = optional("dataworkers.torch").DataLoader
    saved, resumed = (kind(range(20), batch_size, sampler=OwnIterator(), **options) for _ in "ab")
    resumed.load_state_dict(state_after(saved, steps))
    for start in (batch_size * steps, 0):
        assert rows(itertools.islice(resumed, 9)) == list(range(start, stop))


def test_a_loader_reads_such_a_sampler_without_resetting_it():
    saved, resumed = (dw.Loader(range(20), 4, sampler=OwnIterator(), workers=0) for _ in "ab")
    resumed.load_state_dict(state_after(saved, 3))
    for start in (12, 0):
        assert rows(itertools.islice(resumed, 9)) == list(range(start, 20))


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("items", [4, 12])
def test_the_drop_in_warns_of_more_items_than_len_when_torch_does(items, workers, batch_size):
    data = optional("torch.utils.data")

    class Stream(data.IterableDataset):
        def __len__(self):
            return 4

        def __iter__(self):
            return iter(range(items))

    def count_warnings(kind):
        loader = kind(Stream(), batch_size, num_workers=workers)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            len(loader), list(loader)
        return sum("Length of IterableDataset" in str(each.message) for each in caught)

    count = count_warnings(optional("dataworkers.torch").DataLoader)
    assert count == count_warnings(data.DataLoader)
    assert count or items == 4


@pytest.mark.parametrize(
    "state",
    [
        {"_index_sampler_state": {}, "_num_yielded": 3, "_iterator_finished": False},
        {"_snapshot": {}, "_steps_since_snapshot": 0, "_iterator_finished": False},
    ],
)
def test_a_state_that_torchdata_saved_is_named(kind, state):
    with pytest.raises(dw.StateError, match="torchdata saved this state"):
        kind(range(20), 4).load_state_dict(state)


def test_an_empty_state_starts_the_drop_in_afresh():
    loader = optional("dataworkers.torch").DataLoader(range(20), 4)
    loader.load_state_dict(state_after(loader, 2))
    loader.load_state_dict({})
    assert rows(loader) == list(range(20))
