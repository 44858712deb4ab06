"""Code that is right in a plain loop gives the same rows with default options.

Each hazard is written as users write it. tests/vision/test_hazards.py has those that need
torchvision.
"""

import asyncio
import collections
import contextlib
import functools
import itertools
import logging
import os
import queue
import random
import socket
import socketserver
import sqlite3
import subprocess
import sys
import threading
import types
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from plain import assert_parallel, check, check_draws, loaded_rows, plain_rows, seed_all
from support import installed, optional, rows, run_script

import dataworkers as dw

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it is about forks")
N = 200


class Dataset:
    def __len__(self):
        return N


# Which code goes where


def test_our_own_code_stays_on_threads():
    net = dw.trace(lambda x: x * 2, np.ones((4, 2)))
    for loader in (
        dw.Loader(np.ones((8, 2)), 4, transform=net),
        dw.Loader(range(8), 4, sampler=[1, 0], map=float),
        dw.Loader([[1], [1, 2]], 2, collate=dw.Pad()),
        dw.Loader(dw.Mix({"a": [1, 2], "b": np.arange(2)}), 2),
        dw.Loader(dw.Fetcher(lambda worker, size: np.arange(2)), 2),
    ):
        with loader:
            loader.get()
            assert loader.stats().backend == "thread"


def test_any_function_of_the_users_runs_in_processes(tmp_path):
    (tmp_path / "a.jsonl").write_text("1\n2\n")
    own = lambda _: os.getpid()  # noqa: E731
    for source, options in (
        (range(4), {"map": own}),
        (np.arange(4), {"batch_size": 2, "transform": own}),
        (range(4), {"batch_size": 2, "collate": own}),
        (dw.Chunks(lambda _: np.array([os.getpid()]), 4), {}),
        (dw.Shards(tmp_path / "*.jsonl", dw.formats.jsonl), {"map": own}),
        (dw.Shards(["a"], lambda _: iter([os.getpid()])), {}),
        ((n for n in range(4)), {"map": own}),
    ):
        with dw.Loader(source, **options) as loader:
            assert loader.get() != os.getpid()
            assert loader.stats().backend == "fork"


def test_the_reason_for_the_loops_thread_is_logged_once_and_is_in_the_stats(caplog):
    seen = []
    loader = dw.Loader(range(N), 8, map=lambda n: seen.append(n) or n)
    assert loaded_rows(loader) == seen == 2 * list(range(N))
    stats = loader.stats()
    assert (stats.backend, stats.workers) == ("inline", 0)
    assert "your code changes map's variable seen" in stats.advice
    assert 'backend="thread"' in stats.advice
    assert [record.message for record in caplog.records] == [f"{loader.name}: {stats.advice}"]


@pytest.mark.parametrize("backend_name", ["fork", "process"])
def test_a_stated_backend_never_falls_back(backend_name):
    seen = []
    loader = dw.Loader(range(8), 2, map=lambda n: seen.append(n) or n, backend=backend_name)
    assert (rows(loader), seen, loader.stats().backend) == (list(range(8)), [], backend_name)


# Files and connections


@pytest.fixture
def records(tmp_path):
    np.arange(N * 4096, dtype=np.int32).tofile(tmp_path / "records")
    return tmp_path / "records"


class Records(Dataset):
    def __init__(self, path):
        self.file = open(path, "rb")  # noqa: SIM115

    def __getitem__(self, index):
        self.file.seek(index * 4 * 4096)
        return np.frombuffer(self.file.read(4 * 4096), np.int32)[[0, -1]]


def test_a_file_that_is_opened_once(records):
    check(lambda: Records(records), "fork")


@pytest.mark.parametrize("backend_name", ["fork", "drop-in"])
def test_other_forks_get_their_own_place_in_a_file_too(records, backend_name):
    if backend_name == "fork":
        loader = dw.Loader(Records(records), 4, backend="fork", workers=4)
    else:
        optional("torch")
        from dataworkers.torch.data import DataLoader

        loader = DataLoader(Records(records), 4, num_workers=4)
    assert loaded_rows(loader, 5) == plain_rows(Records(records), epochs=5)


def test_a_zip_and_an_npz_that_are_opened_once(tmp_path):
    np.savez(tmp_path / "a.npz", **{f"a{n}": np.full(3000, n) for n in range(N)})

    class Archives(Dataset):
        def __init__(self):
            self.arrays, self.zip = np.load(tmp_path / "a.npz"), zipfile.ZipFile(tmp_path / "a.npz")

        def __getitem__(self, index):
            return [self.arrays[f"a{index}"][-1], self.zip.read(f"a{index}.npy")[-8]]

    check(Archives, "fork")


def test_a_file_that_is_opened_on_first_use_is_no_change(records):
    class Lazy(Records):
        def __init__(self):
            self.file, self.maps = None, {}

        @functools.cached_property
        def offsets(self):
            return list(range(N))

        def __getitem__(self, index):
            if self.file is None:
                self.file = open(records, "rb")  # noqa: SIM115
            if index % 2 not in self.maps:
                self.maps[index % 2] = np.memmap(records, np.int32, "r")
            return super().__getitem__(self.offsets[index]) + self.maps[index % 2][index]

    check(Lazy, "fork")


@pytest.mark.parametrize("how", ["readline", "next", "wrapping"])
def test_a_file_that_is_read_on_and_on(tmp_path, how):
    (tmp_path / "lines").write_text("".join(f"{n}\n" for n in range(2 * N)))

    class Lines(Dataset):
        def __init__(self):
            self.file = (tmp_path / "lines").open()

        def __getitem__(self, index):
            if how == "wrapping" and self.file.tell() > 500:
                self.file.seek(0)
            return int(next(self.file) if how == "next" else self.file.readline())

    check(Lines, "inline")


def test_a_list_of_opened_images(tmp_path):
    pil = optional("PIL.Image")
    for n in range(24):
        pixels = np.random.default_rng(n).integers(0, 255, (80, 80, 3), np.uint8)
        pil.fromarray(pixels).save(tmp_path / f"{n}.png")

    def make():
        return [pil.open(tmp_path / f"{n}.png") for n in range(24)]

    check(make, "fork", 4, lambda image: np.asarray(image)[-1, -1])


@contextlib.contextmanager
def serving(kind, handler):
    with kind(("127.0.0.1", 0), handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_address
        server.shutdown()


class Doubler(socketserver.StreamRequestHandler):
    def handle(self):
        for line in self.rfile:
            self.wfile.write(b"%8d" % (2 * int(line)))


class Asker(Dataset):
    def __init__(self, address, swallows=False):
        self.socket, self.swallows = socket.create_connection(address), swallows

    def __getitem__(self, index):
        with contextlib.suppress(*[Exception] * self.swallows):
            self.socket.sendall(b"%d\n" % index)
            return int(self.socket.recv(8, socket.MSG_WAITALL))
        return -1


@pytest.mark.parametrize("swallows", [False, True])
def test_one_socket(swallows):
    with serving(socketserver.ThreadingTCPServer, Doubler) as address:
        check(lambda: Asker(address, swallows), "inline")


def test_a_stated_fork_refuses_an_inherited_socket():
    with serving(socketserver.ThreadingTCPServer, Doubler) as address:
        dataset = Asker(address, swallows=True)
        with pytest.raises(dw.WorkerError, match=r"connection.*worker_context"):
            dw.Loader(dataset, 4, backend="fork").get()
        assert dataset[4] == 8


def test_a_session_that_has_been_used():
    requests = optional("requests")

    class Echo(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", str(len(self.path) - 1))
            self.end_headers()
            self.wfile.write(self.path[1:].encode())

        def log_message(self, *arguments):
            pass

    class Remote:
        def __init__(self):
            self.session = requests.Session()
            self.session.trust_env = False
            self.length = self[48]

        def __len__(self):
            return self.length

        def __getitem__(self, index):
            return int(self.session.get(f"http://{host}:{port}/{index}").text)

    with serving(ThreadingHTTPServer, Echo) as (host, port):
        check(Remote, "fork", 4)


def test_a_program_behind_pipes():
    class Piped(Dataset):
        def __init__(self):
            self.cat = subprocess.Popen("cat", stdin=-1, stdout=-1, bufsize=0)

        def __getitem__(self, index):
            self.cat.stdin.write(b"%d\n" % index)
            return int(self.cat.stdout.readline())

    for dataset in check(Piped, "inline"):
        dataset.cat.communicate()


def test_workers_do_not_keep_another_programs_pipe_open():
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as program,
        dw.Loader(range(N), 4, map=lambda n: n) as loader,
    ):
        loader.get()
        program.stdin.close()
        assert program.wait(20) == 0
        assert loader.stats().backend == "fork"


@pytest.mark.parametrize("library", ["h5py", "sqlite3"])
def test_features_that_are_cached_in_a_file(tmp_path, library):
    class InHdf5(Dataset):
        def __init__(self, path):
            self.file = optional("h5py").File(path, "a")

        def __getitem__(self, index):
            if str(index) not in self.file:
                self.file[str(index)] = np.full(3, index)
            return self.file[str(index)][0]

        def count(self):
            return len(self.file)

    class InSqlite(Dataset):
        def __init__(self, path):
            self.file = sqlite3.connect(path, isolation_level=None)
            self.file.executescript("pragma synchronous=off; create table t (n primary key)")

        def __getitem__(self, index):
            self.file.execute("insert or ignore into t values (?)", [index])
            return self.file.execute("select n from t where n = ?", [index]).fetchone()[0]

        def count(self):
            return self.file.execute("select count(*) from t").fetchone()[0]

    dataset = {"h5py": InHdf5, "sqlite3": InSqlite}[library](tmp_path / "features")
    with contextlib.closing(dataset.file):
        assert loaded_rows(dw.Loader(dataset, 16)) == 2 * list(range(N))
        assert dataset.count() == N


def test_a_database_cursor():
    class Queried(Dataset):
        def __init__(self):
            self.cursor = sqlite3.connect(":memory:").cursor()

        def __getitem__(self, index):
            return self.cursor.execute("select 2 * ?", (index,)).fetchone()[0]

    check(Queried, "inline")


# Code that changes its own objects


class Vocabulary(Dataset):
    def __init__(self):
        self.ids = {}

    def __getitem__(self, index):
        return self.ids.setdefault(f"word {index * index % 299}", len(self.ids))


class LateVocabulary(Vocabulary):
    def __getitem__(self, index):
        return super().__getitem__(index) if index > 150 else -1


class Counted(Dataset):
    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return self.calls


class Iterated(Dataset):
    def __init__(self):
        self.it = itertools.cycle(range(7, 1000))

    def __getitem__(self, index):
        return next(self.it)


class Noted(Dataset):
    def __init__(self):
        self.bad = set()

    def __getitem__(self, index):
        if index in (90, 170):
            self.bad.add(index)
        return index


class Memoised(Dataset):
    def __init__(self):
        self.cache, self.misses = [None] * 50_000, np.zeros(50_000)

    def __getitem__(self, index):
        if self.cache[index + 1] is None:
            self.cache[index + 1] = index
            self.misses[index + 1] += 1
        return self.cache[index + 1]


class Refilled(Dataset):
    def __init__(self):
        self.buffer = np.zeros(3)

    def __getitem__(self, index):
        self.buffer[:] = index
        return self.buffer


class Tallied(Dataset):
    def __init__(self):
        self.state = types.SimpleNamespace(tally=collections.Counter())

    def __getitem__(self, index):
        self.state.tally[index % 3] += 1
        return self.state.tally[index % 3]


class Clips(Dataset):
    class Jitter:
        def begin(self, index):
            self.shift = index % 5

        def __call__(self, frame):
            return frame + self.shift

    def __init__(self):
        self.transforms = [self.Jitter()]

    def __getitem__(self, index):
        self.transforms[0].begin(index)
        return [self.transforms[0](frame) for frame in range(3)]


@pytest.mark.parametrize(
    "kind",
    [Vocabulary, LateVocabulary, Counted, Iterated, Noted, Memoised, Refilled, Tallied, Clips],
)
def test_code_that_changes_its_own_objects(kind):
    plain, ours = check(kind, "fork" if kind is Noted else "inline")  # it changes only twice
    if kind not in (Iterated, Clips):
        np.testing.assert_equal(vars(ours), vars(plain))


def test_a_global_and_a_variable_of_a_module_and_of_a_class():
    helpers = types.ModuleType("helpers")
    exec(
        "total = 0\nclass Ids: made = 0\ndef add(n):\n global total; total += n; return total",
        vars(helpers),
    )

    def next_id(_):
        helpers.Ids.made += 1
        return helpers.Ids.made

    sums = list(itertools.accumulate(range(N)))
    assert rows(dw.Loader(range(N), 8, map=lambda n: helpers.add(n))) == sums
    assert rows(dw.Loader(range(N), 8, map=next_id)) == list(range(1, N + 1))


def test_a_vocabulary_that_is_made_on_first_use():
    class Ids:
        def __init__(self):
            self.known = {}

        def __call__(self, word):
            return self.known.setdefault(word, len(self.known))

    class Lazy(Dataset):
        ids = None

        def __getitem__(self, index):
            if self.ids is None:
                self.ids = Ids()
            return self.ids(index)

    check(Lazy, "inline")


class Permuted(Dataset):
    @functools.cached_property
    def order(self):
        return np.random.permutation(N)

    def __getitem__(self, index):
        return self.order[index]


class ShuffledShards(Dataset):
    @functools.cache  # noqa: B019
    def shard(self, number):
        return 50 * number + np.random.permutation(50)

    def __getitem__(self, index):
        return self.shard(index // 50)[index % 50]


class AugmentedShards(Dataset):
    @functools.cache  # noqa: B019
    def shard(self, number):
        return 50 * number + np.arange(50)

    def __getitem__(self, index):
        return self.shard(index // 50)[index % 50] + int(random.random())


@pytest.mark.parametrize(
    ("kind", "place"), [(Permuted, "fork"), (ShuffledShards, "inline"), (AugmentedShards, "fork")]
)
def test_a_draw_that_is_memoised(kind, place):
    with dw.Loader(kind(), 4, shuffle=True) as loader:
        assert sorted(rows(loader)) == sorted(rows(loader)) == list(range(N))
        assert loader.stats().backend == place


@pytest.mark.parametrize("source", [list, iter])
def test_samples_that_map_tells_apart_by_identity(source):
    class Label:
        def __init__(self):
            self.name = "same"

    labels = [Label() for _ in range(N)]
    ids = {label: number for number, label in enumerate(labels)}
    assert rows(dw.Loader(source(labels), 8, map=lambda one: ids.get(one, -1))) == list(range(N))


def test_a_method_of_a_model_that_is_being_trained():
    torch = optional("torch")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.losses, self.scale = torch.nn.Linear(1, 1), [], 1

        def collate(self, samples):
            return self.scaled(np.array(samples))

        def scaled(self, batch):
            return batch * self.scale

        def step(self):
            self.layer.weight.data += 1
            self.losses.append(0)

    model = Model()
    with dw.Loader(range(1, N), 1, collate=model.collate) as loader:
        for step in range(1, 10):
            model.step()
            model.scale = 1 if step < 9 else -1
            assert rows(loader.steps(1)) == [step * model.scale]
        assert loader.stats().backend == "fork"


def test_a_vocabulary_under_a_cache():
    loader = dw.Loader(dw.Cached(Vocabulary(), 10**6), 8)
    assert loaded_rows(loader) == plain_rows(Vocabulary())


def test_a_collate_that_refills_one_array():
    batch = np.zeros(8, int)

    def collate(samples):
        batch[:] = samples
        return batch

    assert loaded_rows(dw.Loader(range(N), 8, collate=collate)) == 2 * list(range(N))


def test_code_that_reads_another_loader():
    other = dw.Loader(range(10 * N))
    assert rows(dw.Loader(range(N), 8, map=lambda _: other.get())) == list(range(N))
    other.stop()


@pytest.mark.parametrize("once", [False, True])
def test_a_map_of_a_stream_that_changes_late(once):
    def stream():
        yield from (n + np.random.default_rng().random() for n in range(N))  # it never repeats

    ours, plain = LateVocabulary(), LateVocabulary()
    loader = dw.Loader(stream() if once else stream, 8, map=lambda n: ours[int(n)])
    assert rows(loader) == plain_rows(plain, epochs=1)


# A loop that changes the objects


class Scaled(Dataset):
    scale = 1

    def __getitem__(self, index):
        return self.scale


def test_a_change_between_calls_of_steps_holds_from_the_next_batch():
    dataset = Scaled()
    with dw.Loader(dataset, 2) as loader:
        for dataset.scale in range(2, 7):
            assert set(rows(loader.steps(30))) == {dataset.scale}


def test_a_change_to_one_label_among_many_is_seen():
    labels = np.zeros(100_000, np.int32)
    for source in (dw.Arrays(labels), dw.Chunks(lambda n: labels[n : n + 1], len(labels))):
        with dw.Loader(source, 1) as loader:
            assert rows(loader.steps(1)) == [0]
            labels[1] += 1
            assert rows(loader.steps(1)) == [labels[1]]


def test_a_change_between_epochs_is_seen_with_work_on_the_next():
    dataset = Scaled()
    with dw.Loader(dataset, 50, prefetch_next_epoch=True) as loader:
        for dataset.scale in range(2, 7):
            assert set(rows(loader)) == {dataset.scale}
        assert loader.stats().backend == "fork"


def test_a_change_in_the_middle_of_a_loop_is_seen_soon():
    dataset = Scaled()
    with dw.Loader(dataset, 2) as loader:
        for step, batch in enumerate(loader.steps(20_000)):
            dataset.scale = 1 if step < 20 else 2
            if batch[0] == 2:
                break
        assert (batch[0], loader.stats().backend) == (2, "fork")


def test_a_teacher_that_the_loop_updates():
    torch = optional("torch")
    teacher = torch.nn.Linear(1, 1, bias=False)

    def label(_):
        return teacher(torch.ones(1)).item()

    with dw.Loader(range(N), 4, map=label) as loader:
        for step in range(10):
            teacher.weight.data.fill_(step)
            assert rows(loader.steps(1)) == [step] * 4
        assert "your loop keeps changing" in loader.stats().advice


def test_what_the_code_does_not_use_may_change_freely():
    class Trainer:
        def __init__(self):
            self.step, self.losses, self.offset = 0, [], 1
            self.loader = dw.Loader(range(N), 2, map=self.prepare)

        def prepare(self, sample):
            return sample + self.offset, os.getpid()

    trainer, ids = Trainer(), set()
    for _ in range(N // 2):
        ids.update(next(trainer.loader.steps(1))[1].tolist())
        trainer.step += 1
        trainer.losses.append(0.0)
    assert len(ids) <= trainer.loader.stats().workers + 8
    assert trainer.loader.stats().backend == "fork"
    trainer.loader.stop()


# Random draws


@pytest.mark.parametrize(
    "make",
    [np.random.default_rng, lambda: np.random.RandomState(0), random.Random, lambda: np.random],
)
def test_a_generator_that_the_dataset_holds(make):
    class Noisy(Dataset):
        def __init__(self):
            self.rng = make()

        def __getitem__(self, index):
            return self.rng.random()

    check_draws(lambda **options: dw.Loader(Noisy(), 8, **options), N)


def test_a_stated_seed_alone_decides_the_draws():
    def run(program_seed, seed):
        seed_all(program_seed)
        return rows(dw.Loader(range(8), 2, map=lambda _: np.random.rand(), seed=seed))

    assert run(1, 5) == run(2, 5) != run(1, 6)


@pytest.mark.parametrize("seeding", ["random.seed(k)", "rng = np.random.default_rng(k)"])
def test_any_one_seed_of_a_program_makes_it_repeatable(seeding):
    draw = "random" if seeding.startswith("random") else "rng"
    loader = f"dw.Loader(range(4), 4, map=lambda _: {draw}.random())"
    code = f"import random\n{seeding}\nprint({loader}.get())"
    one, again, other = (run_script(f"k = {k}\n{code}").stdout for k in (1, 1, 2))
    assert one == again != other


def test_a_generator_that_is_made_on_first_use():
    class Lazy(Dataset):
        rng = None

        def __getitem__(self, index):
            self.rng = self.rng or np.random.default_rng(0)
            return self.rng.random()

    assert len(set(loaded_rows(dw.Loader(Lazy(), 8)))) == 2 * N


def test_a_map_that_puts_a_generators_state_back():
    def peek(_):
        state = np.random.get_state()
        value = np.random.rand()
        np.random.set_state(state)
        return value

    check_draws(lambda **options: dw.Loader(range(N), 8, map=peek, **options), N)


@pytest.mark.parametrize("map", [None, lambda n: n + 1])
def test_a_stream_that_draws(map):
    def stream():
        for _ in range(N):
            yield random.random() + np.random.rand()

    check_draws(lambda **options: dw.Loader(stream, 8, map=map, **options), N)


def test_the_loops_own_draws_are_left_alone():
    def stream():
        np.random.seed(7)
        yield from (np.random.rand() for _ in range(N))

    expected = list(stream())
    np.random.seed(0)
    own = np.random.rand(N // 8).tolist()
    for options in ({}, {"map": lambda n: n + 0 * np.random.rand()}):
        np.random.seed(0)
        steps = [(batch, np.random.rand()) for batch in dw.Loader(stream, 8, **options)]
        assert (rows(batch for batch, _ in steps), [draw for _, draw in steps]) == (expected, own)


def test_torchs_random_samplers():
    torch = optional("torch")

    def run(seed, **options):
        torch.manual_seed(seed)
        sampler = torch.utils.data.WeightedRandomSampler(torch.ones(N), N)
        loader = dw.Loader(np.arange(N), 8, sampler=sampler, last="keep", **options)
        return [(batch.tolist(), torch.rand(1))[0] for _ in range(2) for batch in loader]

    first = run(1)
    assert first == run(1) == run(1, workers=0) != run(2)
    assert first[: N // 8] != first[N // 8 :]


def test_ranks_that_are_seeded_apart_share_a_samplers_order():
    class Shuffled:
        def __iter__(self):
            return iter(np.random.permutation(N).tolist())

    found = []
    for rank in range(2):
        seed_all(42 + rank)
        found += rows(dw.Loader(range(N), 4, sampler=Shuffled(), shard=(rank, 2), last="keep"))
    assert sorted(found) == list(range(N))


# What fails or blocks only in a worker


def test_the_users_own_thread_pool():
    class Pooled(Dataset):
        def __init__(self):
            self.pool = ThreadPoolExecutor(1)
            self.pool.submit(int).result()

        def __getitem__(self, index):
            return self.pool.submit(abs, -index).result()

    check(Pooled, "inline")


@pytest.mark.slow
@pytest.mark.parametrize("library", ["jax", "sklearn"])
def test_a_library_with_threads_that_was_used_before(library):
    installed(library)
    imports, function = {
        "jax": ("import jax.numpy as jnp", "float(jnp.ones((n + 200, 200)).sum())"),
        "sklearn": (
            "from sklearn.cluster import KMeans; x = np.arange(4000.0).reshape(-1, 2)",
            "n + int(KMeans(2, random_state=0).fit(x).labels_.sum())",
        ),
    }[library]
    result = run_script(
        f"""
        os.environ["OMP_NUM_THREADS"] = "2"
        {imports}
        f = lambda n: {function}
        f(0)
        found = np.concatenate(list(dw.Loader(range(8), 2, map=f, timeout=20)))
        print(found.tolist() == [f(n) for n in range(8)])
        """
    )
    assert result.stdout == "True\n", result.stderr
    assert "fork()" not in result.stderr


@pytest.mark.slow
def test_code_that_works_only_in_the_main_process():
    own = os.getpid()

    def only_here(sample):
        assert os.getpid() == own
        return sample

    for options in ({}, {"max_skips": 1000}):
        loader = dw.Loader(range(N), 8, map=only_here, **options)
        assert loaded_rows(loader) == 2 * list(range(N))
        assert "fails only in a process" in loader.stats().advice
        assert not loader.stats().skipped


def test_one_failure_of_a_worker_does_not_cost_the_workers():
    own = os.getpid()
    loader = dw.Loader(range(N), 8, map=lambda n: 1 // (n != 99 or os.getpid() == own) * n)
    assert (rows(loader), loader.stats().backend) == (list(range(N)), "fork")


def test_a_real_error_is_raised_with_its_own_traceback_and_bad_items_keep_the_workers(caplog):
    def invert(n):
        return 1 / (n % 10)

    loader = dw.Loader(range(1, N), 4, map=invert)
    with pytest.raises(ZeroDivisionError) as caught:
        list(loader)
    assert (caught.traceback[-1].name, loader.stats().rows) == ("invert", 8)
    skipping = dw.Loader(range(N), 4, map=lambda n: (invert(n), os.getpid()), max_skips=20)
    ids = rows(ids for _, ids in skipping)
    assert (len(ids), len(skipping.stats().skipped)) == (180, 20)
    assert ids.count(os.getpid()) <= 8
    assert "loop's thread" not in caplog.text


def test_a_result_that_cannot_be_pickled():
    lock = threading.Lock()
    loader = dw.Loader(range(4), map=lambda n: lock)
    assert all(value is lock for value in loader)
    assert "cannot be pickled" in loader.stats().advice


def test_a_killed_worker_stays_an_error():
    own = os.getpid()
    loader = dw.Loader(range(8), 2, map=lambda n: os.getpid() != own and os.kill(os.getpid(), 9))
    with pytest.raises(dw.WorkerError, match="SIGKILL"):
        list(loader)


def test_a_process_that_may_have_no_children():
    result = run_script(
        """
        import multiprocessing
        def run(_):
            return dw.Loader(range(4), 4, map=lambda n: n + 1).get().tolist()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.map(run, [0]))
        """
    )
    assert result.stdout == "[[1, 2, 3, 4]]\n", result.stderr


def test_torchs_default_device_is_the_plain_loops_unless_forks_are_stated():
    torch = optional("torch")
    torch.set_default_device("meta")
    try:
        found = [
            dw.Loader([0], map=lambda _: torch.ones(1).device.type, **options).get()
            for options in ({}, {"backend": "fork"})
        ]
    finally:
        torch.set_default_device(None)
    assert found == ["meta", "cpu"]


# Streams


def test_a_stream_is_read_in_the_loops_thread():
    connection = sqlite3.connect(":memory:")
    query = (
        "with recursive t(n) as (select 0 union select n + 1 from t where n < 99) select n from t"
    )
    loader = dw.Loader(connection.execute(query), 8, map=lambda row: row[0])
    assert (rows(loader), loader.stats().backend) == (list(range(100)), "fork")


def test_a_stream_alone_sees_each_change_of_the_loop():
    dataset = Scaled()
    loader = dw.Loader((dataset.scale for _ in itertools.count()), 2)
    for dataset.scale in range(5):
        assert rows(loader.steps(3)) == [dataset.scale] * 6


def test_a_stream_that_waits_for_the_loop():
    inbox = queue.Queue()

    def stream():
        while True:
            yield inbox.get(timeout=20)

    loader = dw.Loader(stream, 1, map=lambda n: n + 1)
    for step in range(5):
        inbox.put(step)
        assert loader.get() == [step + 1]


# Ordinary functions beside those that are concurrent by definition


@pytest.mark.parametrize("beside", ["fetcher", "async"])
@pytest.mark.parametrize("role", ["map", "transform"])
def test_an_ordinary_function_is_never_called_on_two_threads_at_once(beside, role):
    inside, other, buffer = [], threading.Event(), np.zeros(1, int)

    def refill(values):
        inside.append(len(inside))
        if len(inside) > 1:
            other.set()
        buffer[:] = values
        overlapped = other.wait(0.002)
        inside.pop()
        assert not overlapped
        return buffer

    numbers = itertools.count()

    def fetch(worker_id, batch_size):
        if (number := next(numbers)) >= 40:
            raise dw.EndOfData
        return np.array([number])

    async def fetch_async(index):
        await asyncio.sleep(0)
        return np.array([index])

    source = dw.Fetcher(fetch) if beside == "fetcher" else dw.Chunks(fetch_async, 40)
    loader = dw.Loader(source, 1, workers=4, **{role: refill})
    assert (sorted(rows(list(loader))), loader.stats().backend) == (list(range(40)), "thread")


def test_a_lambda_that_returns_a_generator_or_a_coroutine_is_refused():
    async def double(n):
        return 2 * n

    with pytest.raises(TypeError, match=r"returned a generator.*yield from"):
        dw.Loader(range(4), 2, map=lambda n: (m for m in range(n))).get()
    with pytest.raises(TypeError, match=r"returned a coroutine.*async def"):
        dw.Loader(range(4), 2, map=lambda n: double(n)).get()


# Libraries that must stay parallel


@pytest.fixture
def tokenizer():
    tokenizers, transformers = optional("tokenizers"), optional("transformers")
    words = ["[PAD]", "[UNK]", "[MASK]", *map(str, range(N))]
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]")
    fast = tokenizers.Tokenizer(model)
    fast.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    names = {"pad_token": "[PAD]", "unk_token": "[UNK]", "mask_token": "[MASK]"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=fast, **names)


def texts():
    return [" ".join(map(str, range(n % 100, n % 100 + 64))) for n in range(N)]


def test_a_tokenizer_that_is_called_with_two_lengths(tokenizer):
    def encode(text):
        short = tokenizer(text, truncation=True, max_length=4)["input_ids"]
        return short + tokenizer(text, truncation=True, max_length=12)["input_ids"]

    check(texts, "fork", 8, encode)
    assert_parallel(texts(), map=encode)


def test_a_masking_collator_with_a_seed(tokenizer):
    optional("torch")
    from transformers import DataCollatorForLanguageModeling

    def run():
        seed_all(0)
        collate = DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, seed=1)
        loader = dw.Loader([tokenizer(texts()[0])] * 64, 4, collate=collate)
        return [tuple(row) for _ in range(2) for b in loader for row in b["labels"].tolist()]

    first = run()
    assert (len(set(first)), run()) == (128, first)


def test_a_padding_collator(tokenizer):
    optional("torch")
    from transformers import DataCollatorWithPadding

    samples, collate = list(map(tokenizer, texts())), DataCollatorWithPadding(tokenizer)
    with dw.Loader(samples, 4, collate=collate) as loader:
        found = [batch["input_ids"].tolist() for batch in loader]
        assert loader.stats().backend == "fork"
    assert found == [collate(samples[n : n + 4])["input_ids"].tolist() for n in range(0, N, 4)]


def test_a_hugging_face_dataset(tokenizer):
    datasets = optional("datasets")
    data = datasets.Dataset.from_dict({"text": texts(), "n": range(N)}).shuffle(seed=0)
    check(lambda: data.with_format("numpy"), "fork", 8, lambda row: row["n"])
    assert_parallel(data.with_transform(lambda batch: tokenizer(batch["text"])))


@pytest.mark.parametrize("lazily", [False, True])
def test_h5py(tmp_path, lazily):
    h5py = optional("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.arange(N * 50).reshape(N, 50), compression="gzip")

    class Rows(Dataset):
        def __init__(self):
            self.file = None if lazily else h5py.File(tmp_path / "a.h5")

        def __getitem__(self, index):
            if self.file is None:
                self.file = h5py.File(tmp_path / "a.h5")
            return self.file["x"][index]

    check(Rows, "fork")
    assert_parallel(Rows() if lazily else Rows().file["x"])


@pytest.mark.parametrize("lazily", [False, True])
def test_lmdb(tmp_path, lazily):
    lmdb = optional("lmdb")
    with lmdb.open(str(tmp_path)) as env, env.begin(write=True) as txn:
        for n in range(N):
            txn.put(b"%d" % n, b"%d" % (3 * n))

    class Rows(Dataset):
        def __init__(self):
            if not lazily:
                self.open()

        def open(self):
            self.env = lmdb.open(str(tmp_path), readonly=True, lock=False)
            self.txn = self.env.begin()

        def __getitem__(self, index):
            if not hasattr(self, "txn"):
                self.open()
            return int(self.txn.get(b"%d" % index))

    dataset = Rows()
    assert_parallel(dataset)
    assert rows(dw.Loader(dataset, 8)) == list(range(0, 3 * N, 3))


def test_a_data_frame_a_cached_function_and_a_logger():
    pandas = optional("pandas")

    @functools.cache
    def square(n):
        return n * n

    class Rows(Dataset):
        def __init__(self):
            self.frame = pandas.DataFrame({"n": range(N), "name": list(map(str, range(N)))})
            self.log = logging.getLogger("rows")

        def __getitem__(self, index):
            self.log.debug("row %d", index)
            return square(self.frame.iloc[index]["n"]) + int(self.frame["name"][index])

    check(Rows, "fork")


# Systems that cannot fork


@pytest.mark.slow
def test_new_interpreters_get_the_users_modules_as_they_are(monkeypatch, tmp_path):
    monkeypatch.setattr("dataworkers.engine.placement.PROCESSES", "process")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_config.py").write_text("SCALE = 1\ndef scale(n): return n * SCALE")
    import own_config

    own_config.SCALE = 3
    loader = dw.Loader(range(4), 2, map=own_config.scale)
    assert (rows(loader), loader.stats().backend) == ([0, 3, 6, 9], "process")
    check(LateVocabulary, "inline")
    lock = threading.Lock()
    loader = dw.Loader(range(4), 2, map=lambda n: lock and n)
    assert rows(loader) == [0, 1, 2, 3]
    assert "map's variable lock, a lock, cannot be pickled" in loader.stats().advice


def test_a_system_with_no_processes(monkeypatch):
    monkeypatch.setattr("dataworkers.engine.placement.PROCESSES", None)
    check(Scaled, "inline")
