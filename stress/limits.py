"""Tries each limit that the docs state, at it and past it, under a cap on memory and time.

    python stress/limits.py [PREFIX ...]

Each case runs in a process of its own. It needs Linux, 7 GiB of memory and 3 GiB in TMPDIR.
"""

from __future__ import annotations

import asyncio
import bz2
import gzip
import io
import itertools
import json
import logging
import lzma
import os
import signal
import struct
import sys
import tarfile
import tempfile
import threading
import time
import zipfile
import zlib
from functools import partial
from pathlib import Path

import numpy as np
from pytest import raises

import dataworkers as dw

MIB, GIB = 2**20, 2**30
WORKERS, PROCESSES, SPLITS, PIXELS = 4096, 256, 65_536, 178_956_970
CAPS = {}  # each case's function, MiB of resident memory, and seconds of CPU
WAITING = 5  # a case may take this many times its CPU seconds on the clock


def case(mib, seconds):
    def add(function):
        CAPS[function.__name__] = function, mib, seconds
        return function

    return add


def rows(batches):
    return [row for batch in batches for row in batch.tolist()]


def through_json(state):
    return json.loads(json.dumps(state))


class Items:
    def __init__(self, count, fetch):
        self.count, self.fetch = count, fetch

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.fetch(index)


# Options


@case(500, 60)
def workers():
    arrivals, gate = itertools.count(1), threading.Lock()
    gate.acquire()

    def wait_for_all(index):  # a Barrier would wake them at once, to fight for the GIL
        if next(arrivals) == WORKERS:
            gate.release()
        with gate:
            return index

    source = Items(2 * WORKERS, wait_for_all)
    with dw.Loader(source, 1, workers=WORKERS, backend="thread") as loader:
        assert rows(loader) == list(range(2 * WORKERS))
    assert threading.active_count() < 4


@case(500, 60)
def workers_on_shards():
    shards = dw.Shards([range(n, n + 2) for n in range(0, 2 * WORKERS, 2)], iter)
    with dw.Loader(shards, 64, workers=WORKERS, splits=WORKERS) as loader:
        assert sorted(rows(loader)) == list(range(2 * WORKERS))


@case(200, 30)
def processes():
    make = partial(dw.Loader, range(4 * PROCESSES), 1, map=lambda n: -n)
    with make(workers=PROCESSES) as loader:
        assert rows(loader) == list(range(0, -4 * PROCESSES, -1))
        assert (loader.stats().backend, loader.stats().workers) == ("fork", PROCESSES)
    with raises(ValueError, match="at most 256"):
        make(workers=PROCESSES + 1)


@case(200, 30)
def calls_in_flight():
    together, running = asyncio.Barrier(WORKERS), set()

    async def wait_for_all(index):
        running.add(index)
        assert len(running) <= WORKERS
        await together.wait()
        running.remove(index)
        return index

    loader = dw.Loader(range(4 * WORKERS), 64, map=wait_for_all, workers=WORKERS)
    assert rows(loader) == list(range(4 * WORKERS))


@case(100, 10)
def options_past():
    for excess in (1, 10**30):
        for map in (None, asyncio.sleep):
            with raises(ValueError, match="workers must be at most 4096"):
                dw.Loader(range(9), map=map, workers=WORKERS + excess)
        with raises(ValueError, match=r"splits must be .* to 65536"):
            dw.Loader(range(9), splits=SPLITS + excess)
        with raises(ValueError, match=r"seed must be below 2\*\*64"):
            dw.Loader(range(9), seed=2**64 - 1 + excess)
        with raises(ValueError, match=r"epoch must be below 2\*\*64"):
            dw.Loader(range(9)).set_epoch(2**64 - 1 + excess)


@case(100, 10)
def seed_and_epoch():
    def draw(index):
        return index + dw.rng().random() / 2

    for source, shuffle in [
        (range(99), True),
        (lambda: (yield from range(99)), 9),
        (dw.Shards([range(50), range(50, 99)], iter), 32),
    ]:
        make = partial(dw.Loader, source, 9, map=draw, shuffle=shuffle, seed=2**64 - 1)
        loader, resumed = make(), make()
        loader.set_epoch(2**64 - 1)
        first = rows(loader.steps(3))
        resumed.load_state_dict(through_json(loader.state_dict()))
        rest = rows(loader)
        assert rows(resumed) == rest and sorted(map(int, first + rest)) == list(range(99))


# Splits


def change_ranks(source, count, before, after, batch_size):
    """Some ranks take a step and save, and another number of ranks finishes the epoch."""
    make = partial(dw.Loader, source, batch_size, last="keep", splits=SPLITS, workers=2)
    seen, states = [], []
    for rank in range(before):
        with make(shard=(rank, before)) as loader:
            seen += rows(loader.steps(1))
            states.append(through_json(loader.state_dict()))
    merged = through_json(dw.merge_states(states))
    for rank in range(after):
        with make(shard=(rank, after)) as loader:
            loader.load_state_dict(merged)
            seen += rows(loader)
    assert sorted(seen) == list(range(count))


@case(1500, 90)
def splits_of_indices():
    change_ranks(range(2 * SPLITS), 2 * SPLITS, 2, 1, 1024)


@case(1500, 90)
def splits_of_shards():
    shards = dw.Shards([range(n, n + 2) for n in range(0, 2 * SPLITS, 2)], iter)
    change_ranks(shards, 2 * SPLITS, 2, 1, 1024)


@case(1500, 90)
def splits_of_few_shards():
    shards = dw.Shards([range(n, 2 * SPLITS, 4) for n in range(4)], iter)
    change_ranks(shards, 2 * SPLITS, 2, 1, 1024)


@case(1500, 90)
def splits_of_shared_shards():
    shards = dw.Shards([range(n, n + 4) for n in range(0, 2 * SPLITS, 4)], iter)
    change_ranks(shards, 2 * SPLITS, 2, 1, 1024)


@case(1500, 90)
def splits_of_a_stream():
    change_ranks(lambda: (yield from range(2 * SPLITS)), 2 * SPLITS, 2, 1, 1024)


@case(800, 120)
def splits_a_rank_each():
    def make(rank, world):
        options = {"last": "keep", "splits": SPLITS, "workers": 0}
        return dw.Loader(range(2 * SPLITS), 1, shard=(rank, world), **options)

    states = []
    for rank in range(SPLITS):
        with make(rank, SPLITS) as loader:
            assert rows(loader.steps(1)) == [rank]
            states.append(loader.state_dict())
    with raises(dw.StateError, match="rank 7 is missing"):
        dw.merge_states(states[:7] + states[8:])
    resumed = make(5, 1024)
    resumed.load_state_dict(dw.merge_states(states))
    assert sorted(rows(resumed)) == list(range(SPLITS + 5, 2 * SPLITS, 1024))


def lagging(count, batch_size, padding=0):
    """The first split gets nothing, so all of the second's samples wait until the stream ends."""

    def odd(number):
        if number % 2:
            yield np.full(1 + padding // 8, number) if padding else number

    stream = lambda: (yield from range(2 * count))  # noqa: E731
    return dw.Loader(stream, batch_size, map=odd, splits=2, workers=2)


@case(600, 90)
def lag_in_rows():
    assert rows(lagging(10**6, 1000)) == list(range(1, 2 * 10**6, 2))


@case(600, 60)
def lag_in_rows_past():
    with raises(MemoryError, match="so far behind"):
        rows(lagging(10**12, 1000))


@case(1300, 30)
def lag_in_bytes():
    assert [sample[-1] for sample in lagging(1023, None, MIB)] == list(range(1, 2046, 2))


@case(1300, 30)
def lag_in_bytes_past():
    with raises(MemoryError, match="so far behind"):
        list(lagging(10**12, None, MIB))


# Formats


def packed(name, head, filler, mib, tail=b"", compress=gzip.compress):
    """A small file that expands to `mib` MiB of `filler`, between `head` and `tail`."""
    Path(name).write_bytes(compress(head) + compress(filler * MIB) * mib + compress(tail))
    return name


def read(file, reader):
    return list(dw.Loader(dw.Shards([file], reader), splits=1, workers=0))


@case(1900, 30)
def line():
    file = packed("a.gz", b'1\n"', b"x", 255, b"x" * (MIB - 2) + b'"\n2\n')
    first, long, last = read(file, dw.formats.jsonl)
    assert (first, len(long), long.count("x"), last) == (1, 256 * MIB - 2, 256 * MIB - 2, 2)


@case(750, 30)
def line_past():
    Path("holes").write_bytes(b"1\n")
    os.truncate("holes", 100 * GIB)
    for file in [
        packed("just.gz", b'1\n"', b"x", 255, b"x" * (MIB - 1) + b'"\n2\n'),
        packed("far.gz", b'1\n"', b"x", 10_000),
        packed("far.bz2", b'1\n"', b"x", 10_000, compress=bz2.compress),
        packed("far.xz", b'1\n"', b"x", 10_000, compress=lzma.compress),
        "holes",
    ]:
        with raises(ValueError, match=f"{file}, line 2, is longer than the limit"):
            read(file, dw.formats.jsonl)
    for reader in (dw.formats.text, dw.formats.csv):
        with raises(ValueError, match="line 2, is longer than the limit"):
            read(packed("far.gz", b"name\n", b"x", 10_000), reader)


@case(400, 20)
def quoted_cell():
    cell = "x\n" * (MIB // 2 - 1)
    for before in (1, MIB // 4, MIB // 2 - 3, MIB // 2 - 2):
        Path("a.csv").write_text("name\n" + "a\n" * before + f'"{cell}"\nb\n')
        *_, batch = dw.Loader(dw.Shards(["a.csv"]), MIB, splits=1, workers=0)
        assert list(batch["name"][-3:]) == ["a", cell, "b"]
    with raises(ValueError, match="line 2, has a quote that is not closed within 1,048,576"):
        read(packed("a.gz", b'name\n"', b"x\n", 5_000, b'"\n'), dw.formats.csv)


def header(size, kind=tarfile.REGTYPE, format=tarfile.GNU_FORMAT):
    member = tarfile.TarInfo("a.bin")
    member.size, member.type = size, kind
    return member.tobuf(format)


@case(2300, 30)
def tar_member():
    (sample,) = read(packed("a.tgz", header(GIB), b"x", 1024, bytes(1024)), dw.formats.tar)
    assert len(sample["bin"]) == sample["bin"].count(b"x") == GIB


@case(100, 10)
def tar_member_past():
    for head in [
        header(GIB + 1),
        header(2**80),
        header(2**80, format=tarfile.PAX_FORMAT),
        header(GIB + 1, tarfile.GNUTYPE_LONGNAME),
    ]:
        with raises(ValueError, match=r" in a.tgz has .* bytes, which is over the limit"):
            read(packed("a.tgz", head, b"x", 2048), dw.formats.tar)


# Images


def image(format, width, height, stated=None):
    """A grey image, whose header may state another size."""
    from PIL import Image

    Image.new("L", (width, height), 99).save(file := io.BytesIO(), format)
    data = bytearray(file.getvalue())
    if stated and format == "JPEG":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, *stated[::-1])
    elif stated:
        struct.pack_into(">II", data, 16, *stated)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    return bytes(data)


@case(2200, 30)
def pixels():
    from dataworkers.images import Decode

    for format in ("JPEG", "PNG"):
        pixels = Decode()(image(format, 12_470, 14_351))
        assert pixels.size == 3 * PIXELS and pixels.min() == pixels.max() == 99
        del pixels


@case(150, 10)
def pixels_past():
    from PIL import Image

    from dataworkers.images import CenterCrop, Decode, RandomCrop

    for Image.MAX_IMAGE_PIXELS in (Image.MAX_IMAGE_PIXELS, None):  # noqa: B020
        for data in [
            image("JPEG", 8, 8, (12_470, 14_352)),
            image("JPEG", 8, 8, (65_500, 65_500)),
            image("PNG", 8, 8, (PIXELS + 1, 1)),
            image("PNG", 8, 8, (2**31 - 1, 2**31 - 1)),
        ]:
            for map in (Decode(64), CenterCrop(8), RandomCrop(8)):
                with raises(ValueError, match="too many pixels"):
                    dw.Loader([data], map=map).get()


# Nesting and states


def nested(depth, wrap):
    value = 7
    for _ in range(depth):
        value = wrap(value)
    return value


WRAPS = (lambda value: [value], lambda value: (value,), lambda value: {"key": value})


def too_deep(depth):
    """In a sample, the innermost list of numbers is a field, and no level."""
    loop = {}
    loop["left"] = loop["right"] = loop
    return [loop, *(nested(depth, wrap) for wrap in WRAPS[1:]), nested(depth + 1, WRAPS[0])]


@case(150, 30)
def nested_sample():
    for backend in ("thread", "process"):
        make = partial(dw.Loader, batch_size=1, backend=backend, workers=1)
        for wrap in WRAPS:
            with make([nested(64, wrap)]) as loader:
                assert loader.get() == nested(64, wrap)
        for depth, kind in itertools.product((65, 10_000), range(4)):
            with raises(dw.BatchError, match="more than 64 deep, or contains itself"):
                make(range(1), map=lambda _, depth=depth, kind=kind: too_deep(depth)[kind]).get()


class Stream:
    def __init__(self, extra=None):
        self.extra, self.place = extra, 0

    def __iter__(self):
        while self.place < 9:
            self.place += 1
            yield self.place

    def state_dict(self):
        return {"place": self.place, "extra": self.extra}

    def load_state_dict(self, state):
        vars(self).update(state)


def resume_with(extra):
    loader, stream = dw.Loader(Stream(extra), 3, workers=0), Stream()
    loader.get()
    resumed = dw.Loader(stream, 3, workers=0)
    resumed.load_state_dict(through_json(loader.state_dict()))
    assert rows(resumed) == [4, 5, 6, 7, 8, 9] and stream.extra == extra


@case(500, 10)  # The survey of the stream makes a path to each of its 10,000 levels.
def nested_state():
    for wrap in WRAPS:
        resume_with(nested(63, wrap))  # the state's own dict is a level
    for extra in [nested(64, WRAPS[0]), *too_deep(64), *too_deep(10_000)]:
        with raises(dw.StateError, match=r"more than 64 deep|maximum recursion depth"):
            resume_with(extra)


@case(500, 30)
def state():
    resume_with("x" * (64 * MIB - 1024))
    with raises(dw.StateError, match="over the limit of 64 MiB"):
        resume_with("x" * 64 * MIB)


@case(700, 30)
def state_past():
    for make in (lambda: "x" * 512 * MIB, lambda: b"x" * 512 * MIB, lambda: ["x" * MIB] * 1024):
        with raises(dw.StateError, match="over the limit of 64 MiB"):
            resume_with(make())


# Saved nets

ROW = np.zeros((2, 1), np.uint8)


def save_and_load(net):
    net.save("net.zip")
    return dw.load("net.zip")


@case(300, 90)
def net_ops():
    def adding(count):
        return dw.trace(lambda x: sum([1] * count, x), ROW.astype(int))

    net = save_and_load(adding(10_000))
    for each in (net, net.optimize()):
        assert each(np.array([[5]])) == 10_005
    with raises(ValueError, match="at most 10,000 ops"):
        adding(10_001).save("net.zip")


@case(100, 10)
def net_levels():
    net = dw.trace(lambda x: x + 1, ROW)
    for _ in range(31):
        net = dw.trace(lambda x, inner=net: inner(x) + 1, ROW)
    assert (save_and_load(net)(ROW) == 32).all()
    with raises(ValueError, match="at most 32 levels"):
        dw.trace(lambda x: net(x) + 1, ROW).save("net.zip")


@case(150, 10)
def net_json():
    net = dw.trace(lambda x: x + 1, ROW)
    net.name = "n" * (4 * MIB - 1024)
    assert save_and_load(net).name == net.name
    net.name = "n" * 4 * MIB
    with raises(ValueError, match="at most 4,194,304 bytes of JSON"):
        net.save("net.zip")


def net_of(size):
    """It has 32 constants, which hold `size` bytes in all."""

    def add(x):
        for number in range(32):
            x = (x + np.full(size // 32, number, np.uint8)).max(axis=1, keepdims=True)
        return x

    return dw.trace(add, ROW)


@case(7000, 90)
def net_bytes():
    net_of(2 * GIB - MIB).save("net.zip")
    assert (dw.load("net.zip")(ROW) == sum(range(32)) % 256).all()


@case(4600, 60)
def net_bytes_past():
    with raises(ValueError, match="at most 2,147,483,648 bytes"):
        net_of(2 * GIB + 32).save("net.zip")


@case(100, 10)
def net_file_past():
    Path("holes").touch()
    os.truncate("holes", 2 * GIB + 1)
    with raises(ValueError, match="at most 2,147,483,648 bytes"):
        dw.load("holes")
    for name, cause in (("graph.json", "bytes of JSON"), ("constants/0.npy", "compressed")):
        with zipfile.ZipFile("bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("manifest.json", '{"format": 1}')
            with archive.open(name, "w") as member:
                member.writelines([bytes(MIB)] * 256)
        with raises(ValueError, match=cause):
            dw.load("bomb.zip")


# Scale, and bounds on memory


def resume_shuffled(source):
    loader, resumed = (dw.Loader(source, 1000, shuffle=True) for _ in range(2))
    first = rows(loader.steps(100))
    state = loader.state_dict()
    resumed.load_state_dict(through_json(state))
    rest = rows(loader.steps(100))
    assert rows(resumed.steps(100)) == rest and len({*first, *rest}) == 200_000
    assert len(json.dumps(state)) < 2000
    return np.mean(first)


@case(120, 10)
def shuffle_of_10_to_the_10():
    assert 0.49e10 < resume_shuffled(range(10**10)) < 0.51e10


@case(120, 10)
def mix_of_10_to_the_12():
    halves = {"low": range(5 * 10**11), "high": range(5 * 10**11, 10**12)}
    assert 0.49e12 < resume_shuffled(dw.Mix(halves)) < 0.51e12


@case(150, 120)
def glob_of_100_000_shards():
    for number in range(100_000):
        os.mknod(str(number))
    shards = dw.Shards("*", lambda file: [int(Path(file).name)])
    assert sorted(rows(dw.Loader(shards, 1000, shuffle=True))) == list(range(100_000))


@case(700, 30)
def buckets_of_10_million():
    lengths = np.random.default_rng(0).integers(1, 512, 10**7)
    source = Items(10**7, lambda index: np.ones(lengths[index]))
    loader = dw.Loader(source, batching=dw.Buckets(lengths, 4096), shuffle=True)
    assert all(0 < batch.values.size <= 4096 for batch in loader.steps(100))


def block(index):
    return np.full((1, MIB // 8), index)


def fill_buffer(source, **options):
    """The consumer rests until the workers do, and then takes 2 GiB."""
    options |= {"workers": 2, "backend": "thread"}  # All memory is then this process's.
    with dw.Loader(source, 1, buffer_batches=10**6, **options) as loader:
        fetched = 0
        while fetched != (fetched := loader.stats().fetched_rows) or not fetched:
            time.sleep(0.5)
        assert [batch.max() for batch in loader] == list(range(2048))


@case(160, 30)
def buffer_bytes():
    for nbytes in (64 * MIB, 1):
        fill_buffer(Items(2048, block), buffer_bytes=nbytes)


@case(160, 30)
def buffer_bytes_of_chunks():
    fill_buffer(dw.Chunks(block, 2048), buffer_bytes=64 * MIB)


@case(160, 30)
def buffer_bytes_of_a_stream():
    fill_buffer(lambda: (yield from map(block, range(2048))), buffer_bytes=64 * MIB)


@case(230, 30)
def buffer_bytes_with_splits():
    fill_buffer(dw.Shards([range(2048)], partial(map, block)), buffer_bytes=64 * MIB)


@case(1150, 30)
def buffer_bytes_by_default():
    fill_buffer(Items(2048, block))


@case(400, 30)
def shuffle_by_default():
    """Its windows have about 64 MiB in all."""
    shards = dw.Shards([range(n, 2048, 8) for n in range(8)], partial(map, block))
    with dw.Loader(shards, 1, shuffle=True, backend="thread", buffer_bytes=64 * MIB) as loader:
        assert sorted(batch.max() for batch in loader) == list(range(2048))


@case(260, 30)
def cached_max_bytes():
    for folder in (None, "cache"):
        fetched = []
        source = Items(1024, lambda index, log=fetched: log.append(index) or block(index))
        loader = dw.Loader(dw.Cached(source, 128 * MIB, folder), workers=2)
        for _ in range(2):
            assert [sample.max() for sample in loader] == list(range(1024))
        assert 120 <= 2048 - len(fetched) <= 128
    assert sum(file.stat().st_size for file in Path("cache").iterdir()) <= 128 * MIB


@case(120, 60)
def cached_index():
    """Each item takes about 200 bytes to find."""
    loader = dw.Loader(dw.Cached(range(200_000), GIB, "cache"), 1000, workers=0)
    for _ in range(2):
        assert sum(batch.sum() for batch in loader) == sum(range(200_000))


@case(200, 30)
def skips_in_stats():
    options = {"max_skips": 50_000, "backend": "thread"}
    loader = dw.Loader(range(50_001), 9, map=lambda n: 1 // (n // 50_000), **options)
    assert rows(loader) == [1]
    assert [skip.index for skip in loader.stats().skipped] == list(range(40_000, 50_000))


def run(name):
    """The case's fault or None, its seconds on the clock and of CPU, and its peak MiB."""
    _, mib, seconds = CAPS[name]
    with tempfile.TemporaryDirectory() as folder:
        began, fault = time.monotonic(), None
        command = [sys.executable, __file__, "--child", name, folder]
        pid = os.posix_spawn(sys.executable, command, os.environ)
        while not (ended := os.wait4(pid, os.WNOHANG))[0]:
            stat = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            if (
                int(stat[21]) * os.sysconf("SC_PAGE_SIZE") > mib * MIB
                or int(stat[11]) + int(stat[12]) > (seconds + 1) * os.sysconf("SC_CLK_TCK")
                or time.monotonic() > began + WAITING * seconds
            ):
                os.kill(pid, signal.SIGKILL)
            time.sleep(0.02)
        _, status, usage = ended
        wall, cpu = time.monotonic() - began, usage.ru_utime + usage.ru_stime
    if (peak := usage.ru_maxrss / 1024) > mib:
        fault = f"over {mib} MiB"
    elif cpu > seconds or wall > WAITING * seconds:
        fault = f"over {seconds} s"
    elif status:
        fault = f"exit status {os.waitstatus_to_exitcode(status)}"
    return fault, wall, cpu, peak


def main(prefixes):
    if unknown := [each for each in prefixes if not any(n.startswith(each) for n in CAPS)]:
        sys.exit(f"no case begins with {unknown[0]}; the cases are {', '.join(CAPS)}")
    failed = False
    print(f"{'case':26} seconds     CPU  peak MiB", flush=True)
    for name in CAPS:
        if name.startswith(tuple(prefixes) or ""):
            fault, wall, cpu, peak = run(name)
            verdict = f"FAILED: {fault}" if fault else "ok"
            print(f"{name:26} {wall:7.1f} {cpu:7.1f} {peak:9.0f}  {verdict}", flush=True)
            failed |= bool(fault)
    sys.exit(failed)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        os.chdir(sys.argv[3])
        logging.disable()
        CAPS[sys.argv[2]][0]()
    else:
        main(sys.argv[1:])
