"""`async def` code gives what the same code gives without it, with many calls in flight."""

import asyncio
import contextlib
import contextvars
import functools
import gc
import itertools
import threading
import weakref
from collections import Counter

import numpy as np
import pytest
from support import (
    PATIENCE,
    Items,
    assert_same,
    counting_fetcher,
    in_thread,
    optional,
    rows,
    run_script,
    until,
    wait_until_idle,
    worker_threads,
)

import dataworkers as dw
from dataworkers.environment import threads
from dataworkers.executors.loop_context import LoopContext

pytestmark = pytest.mark.filterwarnings("error:coroutine .* was never awaited")


class AsyncItems(Items):
    async def __getitem__(self, index):
        self.asked.append(index)
        return await self.make(index)


def out_of_order(function):
    """The async form of a function, whose calls end in another order than they began."""
    turns = itertools.count()

    async def awaited(*arguments):
        for _ in range(next(turns) * 7 % 5):
            await asyncio.sleep(0)
        return function(*arguments)

    return awaited


def yielding_async(generator):
    async def awaited(*arguments):
        for value in generator(*arguments):
            yield value
            await asyncio.sleep(0)

    return awaited


def drawn(number):
    context = dw.context()
    return number + dw.rng().random() + 1000 * (context.epoch + context.index)


def tagged(sample):
    return drawn(sample) + 1e6 * len(dw.context().source or "")


def twice_or_never(sample):
    for _ in range(int(sample) % 3):
        yield tagged(sample)


def records(file):
    for number in range(7):
        yield drawn(10 * file + number)


def sources(is_async):
    call = out_of_order if is_async else lambda function: function
    indexed = AsyncItems if is_async else Items
    shards = dw.Shards([0, 1, 2], yielding_async(records) if is_async else records)
    return {
        "indexed": indexed(21, call(drawn)),
        "chunks": dw.Chunks(call(lambda index: drawn(np.arange(index % 4))), 9),
        "shards": shards,
        "listed shards": dw.Shards([0, 1, 2], call(lambda file: [file, 10 + file])),
        "mix": dw.Mix({"a": indexed(9, call(drawn)), "bb": Items(8, drawn)}),
        "mixed shards": dw.Mix({"a": indexed(9, call(drawn)), "bb": shards}),
        "stream": lambda: iter(range(21)),
    }


def two_epochs(loader):
    return [list(loader), list(loader)]


@pytest.mark.parametrize("workers", [0, 1, 40])
@pytest.mark.parametrize("kind", sources(False))
def test_the_batches_are_those_of_ordinary_code(kind, workers):
    def make(source, map, **options):
        shuffle = 4 if kind in ("stream", "shards") else kind != "listed shards"
        return dw.Loader(sources(source)[kind], 4, map=map, shuffle=shuffle, **options)

    maps = [(None, None), (tagged, tagged), (tagged, out_of_order(tagged))]
    if kind != "chunks":
        maps.append((twice_or_never, yielding_async(twice_or_never)))
    for ordinary, own in maps:
        expected = two_epochs(make(False, ordinary, workers=0))
        for is_async in (True, False) if ordinary is not own else (True,):
            assert_same(two_epochs(make(is_async, own, workers=workers)), expected)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("indexed", {"batch_size": 4, "shuffle": True}),
        ("indexed", {"batch_size": 4, "splits": 2, "retries": 1}),
        ("indexed", {"batch_size": 4, "shard": (1, 2), "last": "pad", "max_skips": 1}),
        ("chunks", {"batch_size": 4, "splits": 2}),
        ("chunks", {"batch_size": 3}),
        ("mixed shards", {"batch_size": 8, "shuffle": 8}),
    ],
)
def test_a_resume_is_exact(kind, options):
    def make(workers):
        return dw.Loader(sources(True)[kind], map=out_of_order(tagged), workers=workers, **options)

    dw.testing.check_loader(make, workers=(0, 1, 16), epochs=1)


class Meeting:
    """Its calls return only once so many are in flight together."""

    def __init__(self, count):
        self.count, self.inside, self.most, self.threads = count, 0, 0, 0
        self.met = asyncio.Event()

    async def __call__(self, value):
        self.inside += 1
        self.most = max(self.most, self.inside)
        if self.inside == self.count and not self.met.is_set():
            self.threads = len(worker_threads())
            self.met.set()
        await self.met.wait()
        await asyncio.sleep(0)
        self.inside -= 1
        return value


@pytest.mark.parametrize("kind", ["indexed", "map", "stream", "chunks", "fetcher", "shards"])
def test_workers_is_the_number_of_calls_in_flight_and_not_of_threads(kind):
    meet, numbers = Meeting(100), counting_fetcher(1, 800)

    async def chunk(index):
        return np.array([await meet(index)])

    async def fetch(worker_id, batch_size):
        return await meet(numbers(worker_id, batch_size))

    async def read(file):
        for number in range(8):
            yield await meet(8 * file + number)

    source, options = {
        "indexed": (AsyncItems(800, meet), {}),
        "map": (range(800), {"map": meet}),
        "stream": (iter(range(800)), {"map": meet}),
        "chunks": (dw.Chunks(chunk, 800), {}),
        "fetcher": (dw.Fetcher(fetch), {}),
        "shards": (dw.Shards(range(100), read), {"splits": 100}),
    }[kind]
    loader = dw.Loader(source, 16, workers=100, timeout=PATIENCE, **options)
    assert sorted(rows(loader)) == list(range(800))
    assert meet.most == loader.stats().workers == 100
    assert meet.threads <= 2 + max(8, dw.environment.machine.usable_cores())


def test_an_error_comes_in_its_turn_and_names_its_item():
    async def make(index):
        if index in (9, 10):
            raise TimeoutError(f"bad {index}")
        return index

    loader, found = dw.Loader(AsyncItems(20, make), 4), []
    with pytest.raises(TimeoutError, match="bad 9") as caught:
        found.extend(loader)
    assert rows(found) == list(range(8))
    assert "fetch of item 9" in caught.value.__notes__[0]
    loader = dw.Loader(range(20), 4, map=make, max_skips=2)
    assert rows(loader) == [n for n in range(20) if n not in (9, 10)]
    assert [skip.index for skip in loader.stats().skipped] == [9, 10]


@pytest.mark.parametrize("workers", [0, 4])
@pytest.mark.parametrize("error", [asyncio.CancelledError, SystemExit, StopAsyncIteration])
def test_what_could_pass_for_an_ending_is_an_error(error, workers):
    async def make(index):
        raise error

    async def read(file):
        yield await make(file)

    with pytest.raises(dw.WorkerError, match="item 0"):
        list(dw.Loader(AsyncItems(4, make), 2, workers=workers))
    with pytest.raises((dw.WorkerError, RuntimeError)):
        list(dw.Loader(dw.Shards([0], read), 2, workers=workers))


@pytest.mark.parametrize("kind", ["indexed", "shards"])
def test_retries_change_no_batch(kind):
    def make(flaky):
        tries = Counter()

        async def fetch(index):
            value = index + dw.rng().random()
            tries[dw.context().index, index // 100] += 1
            if flaky and index % 5 == 3 and tries[dw.context().index, index // 100] == 1:
                raise ConnectionResetError
            return value

        async def read(file):
            for number in range(6):
                yield await fetch(number)

        async def add(value):
            return await fetch(100 + dw.context().index) + value

        source = AsyncItems(10, fetch) if kind == "indexed" else dw.Shards([0], read)
        return dw.Loader(source, 4, map=add, retries=1, splits=1 if kind == "shards" else None)

    assert_same(list(make(True)), list(make(False)))


def test_a_source_may_refill_one_buffer():
    buffer = np.zeros(2)

    def refill(index):
        buffer[:] = index
        return buffer

    batches = list(dw.Loader(AsyncItems(40, out_of_order(refill)), 8))
    assert np.concatenate(batches)[:, 0].tolist() == list(range(40))


class Stuck:
    """Calls from 4 on wait for ever, until it is freed.

    On several threads, batches may begin out of turn, so later calls pass until 0 to 4 have come.
    """

    def __init__(self):
        self.waiting, self.freed, self.to_come = set(), False, set(range(5))

    async def __call__(self, index):
        self.to_come.discard(index)
        if (index == 4 or (index > 4 and not self.to_come)) and not self.freed:
            self.waiting.add(index)
            try:
                await asyncio.Event().wait()
            finally:
                self.waiting.remove(index)
        return index


@pytest.mark.parametrize("kind", ["indexed", "stream", "shards"])
def test_a_stop_cancels_the_calls_and_loses_nothing(kind):
    stuck = Stuck()

    async def read(file):
        for index in range(40):
            yield await stuck(index)

    loader = {
        "indexed": lambda: dw.Loader(AsyncItems(40, stuck), 4, workers=6),
        "stream": lambda: dw.Loader(iter(range(40)), 4, map=stuck, workers=6),
        "shards": lambda: dw.Loader(dw.Shards([0], read), 4, splits=1),
    }[kind]()
    first = loader.get()
    while 4 not in stuck.waiting:  # A stream is read only while its loop waits.
        with pytest.raises(dw.FetchTimeout):
            loader.get(timeout=0.01)
    with pytest.raises(dw.FetchTimeout, match=r"(item|record) 4"):
        loader.get(timeout=0.01)
    assert loader.stop(PATIENCE)
    assert not stuck.waiting
    stuck.freed = True
    assert rows([first, *loader]) == list(range(40))


def test_a_timeout_shows_where_the_call_waits_and_a_new_epoch_cancels_it():
    stuck = Stuck()
    loader = dw.Loader(AsyncItems(8, stuck), 4, workers=2)
    loader.get()
    until(lambda: 4 in stuck.waiting)
    with pytest.raises(dw.FetchTimeout, match=r"await asyncio.Event\(\).wait\(\)"):
        loader.get(timeout=0.01)
    stuck.freed = True
    loader.set_epoch(1)
    assert rows(loader) == list(range(8))


@pytest.mark.threads
def test_a_fetchers_call_is_never_cancelled(gate):
    numbers = counting_fetcher(2, 20)

    async def fetch(worker_id, batch_size):
        chunk = numbers(worker_id, batch_size)
        await asyncio.to_thread(gate.hold)
        return chunk

    loader = dw.Loader(dw.Fetcher(fetch), 2, workers=1)
    loader.start()
    gate.wait_for()
    assert not loader.stop(0)
    gate.open()
    assert rows(loader) == list(range(20))


def test_a_fetcher_that_has_nothing_yet_is_asked_again():
    answers = iter([None, None, [1], None, [2]])

    async def fetch(worker_id, batch_size):
        return next(answers, [0])

    loader = dw.Loader(dw.Fetcher(fetch), 2, workers=1, map=out_of_order(np.negative))
    assert loader.get().tolist() == [-1, -2]
    loader.stop()


@pytest.mark.parametrize("workers", [0, 50])
def test_all_calls_share_one_worker_context(workers):
    events, offset = [], contextvars.ContextVar("offset")

    @contextlib.asynccontextmanager
    async def client(worker_id):
        events.append(task := asyncio.current_task())
        offset.set(3)
        yield 4
        events.append(asyncio.current_task() is task)

    async def add(number):
        return number + dw.context().resource + offset.get()

    with dw.Loader(range(90), 4, map=add, worker_context=client, workers=workers) as loader:
        assert rows(loader) == list(range(7, 97))
    assert events[1:] == [True]


def test_what_async_code_cannot_use_is_refused():
    source = AsyncItems(4, out_of_order(int))
    with pytest.raises(ValueError, match="event loop in this process"):
        dw.Loader(source, backend="fork")
    with pytest.raises(TypeError, match="asynccontextmanager"):
        list(dw.Loader(source, worker_context=lambda _: contextlib.ExitStack()))
    with pytest.raises(TypeError, match=r"dw\.Shards"):
        dw.Loader(yielding_async(range))


def test_a_coroutine_from_an_ordinary_function_is_refused():
    with pytest.raises(TypeError, match="`async def`"):
        dw.Loader(range(2), map=lambda n: asyncio.sleep(0, n)).get()


def test_a_lock_outlives_a_restart_and_serves_two_loaders():
    lock = asyncio.Lock()

    async def locked(number):
        async with lock:
            return await asyncio.sleep(0, number)

    for _ in range(2):
        with dw.Loader(range(20), 4, map=functools.partial(locked)) as loader:
            assert rows(loader) == list(range(20))
        until(lambda: not worker_threads())


def test_calls_have_the_consumers_variables_and_it_may_have_a_loop_of_its_own():
    variable = contextvars.ContextVar("variable")

    async def look(number):
        seen = variable.get()
        variable.set(-1)
        return seen + await asyncio.to_thread(lambda: dw.context().index)

    async def main(workers):
        variable.set(100)
        return rows(dw.Loader(range(6), 2, map=look, workers=workers))

    assert asyncio.run(main(0)) == asyncio.run(main(2)) == list(range(100, 106))


@pytest.mark.threads
def test_slow_ordinary_code_does_not_run_on_the_loop(gate):
    def decode(index):
        if not index:
            gate.hold()
        return index

    source = AsyncItems(16, out_of_order(int))
    epoch = in_thread(rows, dw.Loader(source, 4, map=decode, workers=4))
    gate.wait_for()
    until(lambda: len(source.asked) == 16)
    gate.open()
    assert epoch.result() == list(range(16))


@pytest.mark.threads
def test_a_thread_that_is_stuck_holds_up_no_later_epoch(gate):
    def decode(index):
        if (dw.context().epoch, index) == (0, 0):
            gate.hold()
        return index

    loader = dw.Loader(AsyncItems(200, out_of_order(int)), 1, map=decode, timeout=PATIENCE)
    loader.start()
    gate.wait_for()
    for epoch in range(1, 8):
        loader.set_epoch(epoch)
        assert rows(loader) == list(range(200))


@pytest.mark.parametrize("options", [{}, {"splits": 1}, {"workers": 2}])
def test_an_error_does_not_wait_for_later_calls(options):
    async def make(index):
        await asyncio.sleep(0 if index < 2 else 1000)
        return 1 // (1 - index)

    with pytest.raises(ZeroDivisionError):
        list(dw.Loader(AsyncItems(8, make), 8, timeout=PATIENCE, **options))


def test_a_late_worker_may_join_while_the_last_one_leaves():
    context, unblocked, leaving = LoopContext(), threading.Event(), []
    for _ in range(2):
        context.join(None, contextvars.Context())
        context.loop.call_soon_threadsafe(unblocked.wait, PATIENCE)
        leaving.append(in_thread(context.leave))
        until(lambda: not context._members)
    unblocked.set()
    assert [each.result(PATIENCE) for each in leaving] == [None, None]


@pytest.mark.parametrize("wrap", [out_of_order, lambda function: function])
def test_a_stop_ends_a_fetchers_retries_unless_it_has_rows_in_hand(wrap):
    numbers, tries = counting_fetcher(2, 6), Counter()

    def flaky(name, most, function):
        def call(*arguments):
            tries[name] += 1
            if tries[name] <= most:
                raise ConnectionResetError
            return function(*arguments)

        return wrap(call)

    with dw.Loader(dw.Fetcher(flaky("fetch", 99, numbers)), workers=1, retries=99) as loader:
        until(lambda: tries["fetch"])
        assert loader.stop(PATIENCE)
    loader = dw.Loader(dw.Fetcher(numbers), map=flaky("map", 3, abs), workers=1, retries=9)
    loader.start()
    until(lambda: tries["map"])
    assert loader.stop(PATIENCE)
    assert rows(loader) == list(range(6))


def test_an_ordinary_getitems_does_its_own_awaiting():
    class Together(AsyncItems):
        def __getitems__(self, indices):
            return [asyncio.run(self[index]) for index in indices]

    assert rows(dw.Loader(Together(6, out_of_order(int)), 2, backend="fork")) == list(range(6))


def test_a_dropped_loader_ends_its_threads_and_calls(no_gc):
    stuck = Stuck()
    loader = dw.Loader(AsyncItems(40, stuck), 4)
    loader.get()
    del loader
    until(lambda: not worker_threads() and not stuck.waiting)


def test_a_call_that_outlives_its_dropped_loader_ends_in_silence(caplog):
    begun, is_gone = threading.Event(), threading.Event()

    async def slow_to_end(number):
        try:
            begun.set()
            await asyncio.Event().wait()
        finally:
            await asyncio.to_thread(is_gone.wait, PATIENCE)

    loader = dw.Loader(dw.Chunks(slow_to_end, 1))
    loader.start()
    assert begun.wait(PATIENCE)
    weakref.finalize(loader._controller.pipeline.code, is_gone.set)
    del loader
    until(lambda: not worker_threads())
    gc.collect()
    assert is_gone.is_set() and not caplog.text


def test_idle_workers_keep_no_user_object_alive():
    class Trainer:
        def __init__(self):
            self.loader = dw.Loader(range(1000), 2, map=self.fetch, workers=2)

        async def fetch(self, number):
            return number

    trainer = Trainer()
    trainer.loader.get()
    wait_until_idle(trainer.loader)
    reference = weakref.ref(trainer)
    del trainer
    until(lambda: gc.collect() >= 0 and reference() is None)


def test_a_real_http_client(caplog):
    asked = Counter()
    aiohttp, web = optional("aiohttp"), optional("aiohttp.web")

    async def square(request):
        asked[request.path] += 1
        if asked[request.path] == 1 and request.path == "/7":
            request.transport.abort()
        if request.path == "/8" or (asked[request.path] == 1 and request.path == "/9"):
            return web.Response(status=404 if request.path == "/8" else 503)
        return web.Response(text=str(int(request.match_info["number"]) ** 2))

    @contextlib.asynccontextmanager
    async def client(worker_id):
        app = web.Application()
        app.router.add_get("/{number}", square)
        await (runner := web.AppRunner(app)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        url, headers = f"http://127.0.0.1:{runner.addresses[0][1]}", {"Authorization": "secret"}
        async with aiohttp.ClientSession(url, headers=headers, raise_for_status=True) as session:
            yield session
        await runner.cleanup()

    async def download(number):
        async with dw.context().resource.get(f"/{number}") as response:
            return int(await response.text())

    with dw.Loader(
        range(200), 16, map=download, worker_context=client, retries=1, max_skips=1
    ) as loader:
        assert rows(loader) == [number**2 for number in range(200) if number != 8]
    assert (asked["/7"], asked["/8"], asked["/9"]) == (2, 1, 2)
    assert "404" in caplog.text and "secret" not in caplog.text


def test_a_fork_has_its_own_loop_and_stuck_calls_do_not_hold_up_the_exit():
    result = run_script(
        """
        import asyncio
        async def fetch(number):
            return await asyncio.to_thread(time.sleep, 0 if number < 8 else 1000) or number
        loader = dw.Loader(range(100), 4, map=fetch)
        loader.get()
        if not (child := os.fork()):
            os._exit(int(loader.get()[0]))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), loader.get()[0])
        """,
        "-W",
        "ignore::DeprecationWarning",
    )
    assert (result.stdout, result.stderr) == ("4 4\n", "")


async def same(number):
    await asyncio.sleep(0)
    return number


def test_a_context_that_ends_by_itself_fails_the_epoch_before_its_resource_is_misused():
    is_used, is_closed = asyncio.Event(), asyncio.Event()

    async def heartbeat():
        await is_used.wait()
        raise ConnectionError

    @contextlib.asynccontextmanager
    async def connect(worker_id):
        store = {0: 100}
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(heartbeat())
                yield store
        finally:
            store.clear()
            is_closed.set()

    async def look_up(key):
        is_used.set()
        await is_closed.wait()
        return dw.context().resource.get(key, -1)

    with pytest.raises(dw.WorkerError, match="the worker_context ended") as caught:
        dw.Loader([0], 1, map=look_up, worker_context=connect, max_skips=1).get()
    assert isinstance(caught.value.__cause__.exceptions[0], ConnectionError)


def test_calls_that_wait_for_a_context_that_has_ended_fail_at_once():
    @contextlib.asynccontextmanager
    async def connect(worker_id):
        async with asyncio.timeout(None) as session:
            yield session

    async def ask(key):
        dw.context().resource.reschedule(0)
        await asyncio.Event().wait()

    with pytest.raises(dw.WorkerError, match="the worker_context ended"):
        dw.Loader(range(8), 4, map=ask, workers=1, worker_context=connect).get(PATIENCE)


def test_a_context_that_is_cancelled_as_it_enters_does_not_cancel_the_consumer():
    @contextlib.asynccontextmanager
    async def connect(worker_id):
        raise asyncio.CancelledError
        yield

    with pytest.raises(dw.WorkerError, match="was cancelled"):
        dw.Loader(range(4), 2, map=same, worker_context=connect).get()


def test_stop_iteration_in_to_thread_is_an_error():
    async def first_of_nothing(number):
        return await asyncio.to_thread(next, iter(()))

    with pytest.raises(dw.WorkerError, match="StopIteration"):
        dw.Loader(range(1), 1, map=first_of_nothing).get(PATIENCE)


def test_a_stop_lets_a_generator_within_a_read_clean_up():
    closed = []

    async def lines():
        try:
            for number in itertools.count():
                yield number
        finally:
            for _ in range(50):
                await asyncio.sleep(0)
            closed.append(True)

    async def read(shard):
        async for number in lines():
            yield number

    with dw.Loader(dw.Shards(["a"], read), 2, workers=1, splits=1) as loader:
        loader.get()
    assert closed == [True]


def test_the_exit_knows_of_a_call_in_to_thread():
    async def is_known(number):
        return await asyncio.to_thread(lambda: threading.current_thread() in threads._live_threads)

    assert dw.Loader(range(1), map=is_known).get()


@pytest.mark.threads
def test_the_exit_ends_an_async_call_that_is_computing():
    """One that was left to return from torch during the exit would abort the process."""
    result = run_script("""
        computing = threading.Event()

        async def compute(number):
            try:
                computing.set()
                while True:
                    sum(range(1000))
            finally:
                print("ended")

        loader = dw.Loader(range(1), 1, map=compute)
        loader.start()
        computing.wait()
    """)
    assert (result.returncode, result.stdout) == (0, "ended\n")


def test_a_loader_with_no_workers_that_is_collected_in_a_cycle_leaves_its_context():
    result = run_script("""
        import contextlib, gc

        @contextlib.asynccontextmanager
        async def connect(worker_id):
            yield
            print("left")

        async def same(number):
            return number

        gc.disable()
        cycle = [dw.Loader(range(9), 2, map=same, workers=0, worker_context=connect)]
        gc.collect(0)  # the loader is now older than its tasks, and so is finalised after them
        cycle[0].get()
        cycle.append(cycle)
        del cycle
        gc.collect()
    """)
    assert (result.returncode, result.stdout, result.stderr) == (0, "left\n", "")


@pytest.mark.threads
def test_a_blocked_loop_is_waited_for_once_however_many_stacks_are_asked_for():
    from dataworkers.executors.event_loop import SharedLoop

    shared, unblocked, asked = SharedLoop(), threading.Event(), []
    shared.acquire().call_soon_threadsafe(unblocked.wait, PATIENCE)
    thread = shared._thread
    assert [shared.ask(lambda: asked.append(1)) for _ in range(3)] == [None] * 3
    unblocked.set()
    until(lambda: shared.ask(lambda: "answered"))
    shared.release()
    thread.join(PATIENCE)
    shared.close_if_idle()
    assert asked == [1]


def test_what_a_call_does_to_its_task_reaches_no_other_call():
    variable = contextvars.ContextVar("variable", default=None)

    async def make(index):
        await asyncio.sleep(0)
        before = variable.get()
        if index % 3 == 1:
            variable.set(np.zeros(2))
        elif index % 3 == 2:
            asyncio.current_task().cancel()
        return index if before is None else -1

    assert rows(dw.Loader(AsyncItems(30, make), 10, workers=2)) == list(range(30))
