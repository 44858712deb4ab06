"""Code that is wrong on several threads is warned of once, and `check_loader` catches it."""

import itertools
import random
import threading
import types
import zipfile

import numpy as np
import pytest
from libraries import fast_tokenizer
from support import Items, optional, wait_until_idle

import dataworkers as dw
from dataworkers.hazards.threads import ThreadWatch


class Records:
    """Opens its file lazily, and reads by seek."""

    def __init__(self, path):
        self.path, self.file = path, None

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.file = self.file or open(self.path, "rb")  # noqa: SIM115
        self.file.seek(index)
        return self.file.read(1).hex()

    def __del__(self):
        if self.file:
            self.file.close()


def with_a_file(folder):
    (folder / "records").write_bytes(bytes(range(8)))
    return lambda: Records(folder / "records")


def with_a_tokenizer(folder):
    tokenizer = fast_tokenizer()

    def encode(index):
        length = 2 + index % 2
        return str(tokenizer("a b c d", truncation=True, max_length=length)["input_ids"])

    return lambda: Items(8, encode)


def with_seeding(folder):
    torch = optional("torch")

    def pair(index):
        torch.manual_seed(index)
        image = torch.rand(1)
        torch.manual_seed(index)
        return image, torch.rand(1)

    return lambda: Items(8, pair)


def with_a_buffer(folder):
    buffer = np.zeros(4)

    def fill(index):
        buffer.fill(index)
        return buffer

    return lambda: Items(8, fill)


@pytest.mark.parametrize("hazard", [with_a_file, with_a_tokenizer, with_seeding, with_a_buffer])
def test_check_loader_catches_it(hazard, tmp_path):
    source = hazard(tmp_path)
    with pytest.raises(AssertionError, match=r"workers=4.*that threads share"):
        dw.testing.check_loader(lambda workers: dw.Loader(source(), 2, workers=workers))


@pytest.mark.parametrize(
    ("hazard", "words"),
    [
        (with_a_file, "source.file is an open file"),
        (with_a_tokenizer, "source.make's variable tokenizer._tokenizer is a fast tokenizer"),
        (with_seeding, "torch's global generator"),
        (lambda _: lambda: Items(8, lambda _: random.random()), "random's global generator"),
        (lambda _: lambda: lambda: iter(np.random.rand(8)), "np.random's global generator"),
    ],
)
def test_the_loader_warns_once(hazard, words, tmp_path, caplog):
    loader = dw.Loader(hazard(tmp_path)(), 2, workers=2)
    for _ in range(3):
        list(loader)
    assert caplog.text.count(words) == caplog.text.count("may be wrong") == 1
    assert 'backend="process"' in caplog.text


def test_a_buffer_that_two_threads_refill_is_warned_of(caplog):
    buffer, turns = np.zeros(4), [threading.Event() for _ in range(3)]

    def fill(index):
        assert turns[index].wait(20)
        buffer.fill(index)
        return buffer

    def pass_on(sample):
        turns[dw.context().index + 1].set()
        if not dw.context().index:
            assert turns[2].wait(20)  # so that the other worker gets the other item
        return 0

    turns[0].set()
    list(dw.Loader(Items(2, fill), map=pass_on, workers=2))
    assert caplog.text.count("refilled an array") == 1


def test_safe_code_gets_no_warning(tmp_path, caplog):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("row", "x")
    own, constant = threading.local(), np.ones(3)
    with zipfile.ZipFile(tmp_path / "data.zip") as archive, open(tmp_path / "log", "w") as log:

        def fetch(index):
            log.flush()
            buffer = vars(own).setdefault("buffer", np.zeros(2))
            buffer.fill(dw.rng().random())
            return archive.read("row"), buffer, constant

        for _ in dw.Loader(Items(200, fetch), 4, workers=3):
            random.random(), np.random.random()  # the training loop's own draws
    for options in ({"workers": 1}, {"workers": 0}):
        list(dw.Loader(with_a_file(tmp_path)(), 2, **options))
    assert not caplog.text


class Sample:
    def __init__(self, value):
        self.value, self.cache = np.array([value]), None


def double(sample):
    sample.value *= 2
    return sample.value


@pytest.mark.parametrize("workers", [0, 2])
def test_an_object_that_is_changed_or_refilled_is_warned_of(workers, caplog):
    def refilling():
        sample = Sample(0)
        for sample.value in range(4):
            yield sample

    changing = dw.Loader(
        [Sample(n) for n in range(1, 200)], 4, map=double, shuffle=True, workers=workers
    )
    for loader in (changing, dw.Loader(refilling, 2, workers=workers)):
        caplog.clear()
        list(loader), list(loader), list(loader)
        assert caplog.text.count("the same Sample again, with other contents") == 1


def test_an_object_that_is_new_or_only_fills_its_cache_is_not(caplog):
    def remember(sample):
        sample.cache = types.SimpleNamespace()
        return 0

    for loader in (
        dw.Loader(Items(99, Sample), 4, map=double),
        dw.Loader([Sample(1)], map=remember),
    ):
        list(loader), list(loader)
    assert not caplog.text


@pytest.mark.parametrize("look", [1, 2, 3])
def test_draws_are_warned_of_though_all_fall_just_after_a_look(look, gate, caplog, monkeypatch):
    def draw(index):
        gate.hold()
        return random.random()

    def let_the_workers_finish(watch):
        look_for_draws(watch)
        if next(looks) == look:
            gate.open()
            wait_until_idle(loader)

    looks, look_for_draws = itertools.count(1), ThreadWatch.look_for_draws
    monkeypatch.setattr(ThreadWatch, "look_for_draws", let_the_workers_finish)
    loader = dw.Loader(Items(4, draw), 2, workers=2)
    assert len(list(loader)) == 2
    assert caplog.text.count("random's global generator") == 1


def test_draws_are_warned_of_though_all_fall_before_the_first_read(caplog, monkeypatch):
    def begin_late(watch):
        wait_until_idle(loader)
        begin_read(watch)

    begin_read = ThreadWatch.begin_read
    monkeypatch.setattr(ThreadWatch, "begin_read", begin_late)
    loader = dw.Loader(Items(4, lambda _: random.random()), 2, workers=2)
    assert len(list(loader)) == 2
    assert caplog.text.count("random's global generator") == 1
