"""The drop-in's resumes, for objects that keep more than a place, and at awkward moments."""

import itertools
import random
import sys

import numpy as np
import pytest
from support import optional

torch = optional("torch")

from torch.utils import data  # noqa: E402
from torch_layer.subjects import StatefulSampler  # noqa: E402

import dataworkers as dw  # noqa: E402
from dataworkers.torch.data import DataLoader  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will")


class ByEpoch:
    """Its state holds no place."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.random.default_rng(self.epoch).permutation(12).tolist())

    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


class CountsEpochs(ByEpoch, data.IterableDataset):
    set_epoch = None

    def __iter__(self):
        self.epoch += 1
        yield from super().__iter__()


class Draws(data.Dataset):
    def __init__(self, generator, length=12):
        self.generator, self.length = generator, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index * 1000 + int(torch.randint(1000, (), generator=self.generator))


class Reseeds(Draws):
    def set_epoch(self, epoch):
        self.generator.manual_seed(epoch)


class SeedsOnFirstUse(Draws):
    def __getitem__(self, index):
        self.generator = self.generator or seeded(random.getrandbits(9))
        return super().__getitem__(index) + random.random()


class ForgetsSeed(SeedsOnFirstUse):
    def set_epoch(self, epoch):
        self.generator = None


def seeding_on_first_use(kind=SeedsOnFirstUse, **options):
    random.seed(0)
    return DataLoader(kind(None), 2, generator=seeded(), **options)


def seeded(seed=1):
    return torch.Generator().manual_seed(seed)


def sharing_its_generator(**options):
    return DataLoader(Draws(own := seeded()), 4, shuffle=True, generator=own, **options)


def many_and_deep(**options):
    parts = [data.Subset(Draws(seeded(n), 2), [0, 1]) for n in range(40)]
    return DataLoader(data.Subset(data.ConcatDataset(parts), range(68, 80)), 3, **options)


LOADERS = {
    "set_epoch on a sampler": lambda **more: DataLoader(range(12), 4, sampler=ByEpoch(), **more),
    "set_epoch on a dataset": lambda **more: DataLoader(Reseeds(seeded()), 4, **more),
    "a sampler that counts": lambda **more: DataLoader(range(12), 4, None, CountsEpochs(), **more),
    "a stream that counts": lambda **more: DataLoader(CountsEpochs(), 4, **more),
    "one generator for both": sharing_its_generator,
    "a generator made on first use": seeding_on_first_use,
    "one made on each epoch's first use": lambda **more: seeding_on_first_use(ForgetsSeed, **more),
    "many generators": many_and_deep,
}


def events(loader, first_epoch, step=list):
    """Each batch or end, with the epoch that a state from after it resumes, and that state."""
    for epoch in range(first_epoch, 2):
        for part in (loader.dataset, loader.sampler):
            if getattr(part, "set_epoch", None):
                part.set_epoch(epoch)
        for batch in loader:
            step()
            yield batch.tolist(), epoch, loader.state_dict()
        yield "end", epoch + 1, loader.state_dict()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", LOADERS)
def test_it_is_exact_from_every_step(kind, workers):
    whole = list(events(LOADERS[kind](num_workers=workers), 0))
    for done, (_, epoch, state) in enumerate(whole, 1):
        resumed = LOADERS[kind](num_workers=workers)
        resumed.load_state_dict(state)
        assert [e[0] for e in events(resumed, epoch)] == [e[0] for e in whole[done:]], done


@pytest.mark.parametrize("has_begun", [False, True])
@pytest.mark.parametrize("kind", ["set_epoch on a dataset", "one made on each epoch's first use"])
def test_a_state_from_just_after_set_epoch_has_its_change(kind, has_begun):
    list(loader := LOADERS[kind]())
    loader.dataset.set_epoch(1)
    batches = iter(loader) if has_begun else loader
    state, expected = loader.state_dict(), [batch.tolist() for batch in batches]
    resumed = LOADERS[kind]()
    resumed.dataset.set_epoch(1)
    resumed.load_state_dict(state)
    assert [batch.tolist() for batch in resumed] == expected


@pytest.mark.parametrize("length", [1, 3, 5])
def test_a_sampler_with_a_state_may_end_on_a_short_batch(length):
    def run(first_epoch, state=None):
        loader = DataLoader(range(9), 2, sampler=StatefulSampler(length))
        if state is not None:
            loader.load_state_dict(state)
        return list(events(loader, first_epoch, random.random))

    whole = run(0)
    for done, (_, epoch, state) in enumerate(whole, 1):
        assert [event[0] for event in run(epoch, state)] == [event[0] for event in whole[done:]]


def next_with_signal(batches, calls, handler):
    """Run `handler` as a signal would, at the start of that call within the DataLoader's files."""

    def trace(frame, event, argument):
        is_own = "torch/data/" in frame.f_code.co_filename
        if is_own and frame.f_code.co_name != "<genexpr>" and next(count) == calls:
            handler()

    count = itertools.count()
    sys.settrace(trace)
    try:
        return next(batches).tolist()
    finally:
        sys.settrace(None)


@pytest.mark.parametrize(("workers", "stride"), [(0, 1), (1, 2)])
def test_a_signal_at_any_moment_may_save_and_interrupt(workers, stride):
    def make():
        return DataLoader(range(10), 2, True, num_workers=workers, generator=seeded())

    def handler():
        states.append(loader.state_dict())
        raise KeyboardInterrupt

    _, *expected = (batch.tolist() for batch in make())
    for calls in itertools.count(0, stride):
        states, batches = [], iter(loader := make())
        next(batches)
        try:
            next_with_signal(batches, calls, handler)
            break
        except KeyboardInterrupt:
            states.append(loader.state_dict())
        assert [batch.tolist() for batch in batches] == expected, calls
        for state in states:
            (resumed := make()).load_state_dict(state)
            assert [batch.tolist() for batch in resumed] == expected, calls
    assert calls > 10


@pytest.mark.parametrize("at", [0, 6])
def test_ctrl_c_with_no_workers_undoes_the_draws_of_its_batch(at):
    class Noisy(data.IterableDataset):
        def __iter__(self):
            for number in range(8):
                yield random.random()
                if number in interruptions:
                    interruptions.clear()
                    states.append(loader.state_dict())
                    raise KeyboardInterrupt

    interruptions, states, found = set(), [], []
    random.seed(0)
    expected = torch.cat(list(DataLoader(Noisy(), 2))).tolist()
    interruptions.add(at)
    random.seed(0)
    batches = iter(loader := DataLoader(Noisy(), 2))
    with pytest.raises(KeyboardInterrupt):
        found.extend(batches)
    states.append(loader.state_dict())
    assert torch.cat([*found, *batches]).tolist() == expected
    for state in states:
        (resumed := DataLoader(Noisy(), 2)).load_state_dict(state)
        assert torch.cat([*found, *resumed]).tolist() == expected


class Noisy(data.Dataset):
    def __init__(self, shared):
        self.shared, self.rng = shared, None
        self.stateless = type("Secure", (random.SystemRandom,), {})()

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index, self.rng.random()


@pytest.mark.parametrize("shares_generator", [False, True])
@pytest.mark.parametrize("interrupted_epoch", [0, 1])
def test_ctrl_c_in_an_epochs_first_batch_changes_no_draw(interrupted_epoch, shares_generator):
    def run(interrupted_epoch):
        def collate(samples):
            if interruptions:
                raise interruptions.pop()
            return samples

        interruptions, generator = [], torch.Generator().manual_seed(3)
        dataset = Noisy(generator if shares_generator else None)
        loader = DataLoader(dataset, 2, shuffle=True, generator=generator, collate_fn=collate)
        for epoch in range(3):
            dataset.rng = np.random.default_rng(epoch)
            batches = iter(loader)
            if epoch == interrupted_epoch:
                interruptions.append(KeyboardInterrupt)
                with pytest.raises(KeyboardInterrupt):
                    next(batches)
            yield list(batches)

    assert list(run(interrupted_epoch)) == list(run(None))


def test_a_replay_that_fails_names_the_error(tmp_path):
    class Lines(data.IterableDataset):
        def __iter__(self):
            yield from (tmp_path / "lines").read_text()

    (tmp_path / "lines").write_text("abcd")
    first, second = DataLoader(Lines()), DataLoader(Lines())
    next(iter(first))
    second.load_state_dict(first.state_dict())
    (tmp_path / "lines").unlink()
    with pytest.raises(dw.StateError, match="FileNotFoundError"):
        list(second)


def test_its_states_are_not_called_damaged_by_merge_states():
    with pytest.raises(dw.StateError, match="give each rank its own"):
        dw.merge_states([DataLoader(range(8), 2).state_dict()])
