"""Each library's ways to run a workload. A way gives a function that starts an epoch."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from workloads import Gather, Large, SlowStorage, Workload, collate

Epochs = Callable[[], Iterable[Any]]
Ways = dict[str, Callable[[], Epochs]]


class Plan:
    """An epoch's indices, in batches, as cheaply as a user could make them."""

    def __init__(self, workload: Workload, batched: bool = True) -> None:
        self.workload, self.batched, self.rng = workload, batched, np.random.default_rng(0)

    def __iter__(self) -> Iterator[Any]:
        rows, size = self.workload.rows, self.workload.batch_size
        order: Any = self.rng.permutation(rows) if self.workload.shuffle else np.arange(rows)
        order = order if isinstance(self.workload, Gather) else order.tolist()
        return (
            (order[at : at + size] for at in range(0, rows, size)) if self.batched else iter(order)
        )


def grains(workload: Workload) -> list[bool]:
    """Whether a task is a batch. A task for each sample pays only when samples are slow."""
    return [True, False] if isinstance(workload, SlowStorage) else [True]


def process_counts(workload: Workload) -> list[int]:
    return [min(count, workload.most_processes) for count in workload.workers]


def label(workers: int, batched: bool, processes: bool) -> str:
    kind = "processes" if processes else "threads"
    return f"{workers} {kind}, a task per {'batch' if batched else 'sample'}"


def dataworkers(workload: Workload, counts: Iterable[Any] = ()) -> Ways:
    import dataworkers as dw

    def make(**options: Any) -> Epochs:
        source = (
            dw.Arrays(workload.data, workload.labels) if isinstance(workload, Gather) else workload
        )
        return dw.Loader(source, workload.batch_size, shuffle=workload.shuffle, **options).__iter__

    ways = {f"workers={count}": functools.partial(make, workers=count) for count in counts}
    name = ", ".join(f"{key}={value!r}" for key, value in workload.own_options.items())
    return ways or {name or "defaults": functools.partial(make, **workload.own_options)}


def on_threads(workload: Workload) -> Ways:
    """For code that its user knows to be safe on them. `Arrays` run there anyway."""
    import dataworkers as dw

    def make() -> Epochs:
        options = {"shuffle": workload.shuffle, "backend": "thread", **workload.own_options}
        return dw.Loader(workload, workload.batch_size, **options).__iter__

    return {} if isinstance(workload, Gather) or workload.processes else {'backend="thread"': make}


def bare_threads(workload: Any) -> Ways:
    """Each refills one buffer and hands nothing over, so this is the most that copying allows."""

    def fill(out: Any, batches: list[Any]) -> None:
        for indices in batches:
            if isinstance(workload, Gather):
                workload.data.take(indices, 0, out[: len(indices)], "clip")
            else:
                for row, index in enumerate(indices):
                    out[row] = workload[index][0]

    def make() -> Epochs:
        plan = Plan(workload)
        outs = [workload.batch(next(iter(plan)))[0] for _ in range(2)]

        def epoch() -> Iterable[Any]:
            batches = list(plan)
            threads = [
                threading.Thread(target=fill, args=(out, batches[number::2]))
                for number, out in enumerate(outs)
            ]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            return [(None, np.asarray(indices)) for indices in batches]

        return epoch

    return {"warm buffers": make} if type(workload) in (Gather, Large) else {}


def plain_loop(workload: Workload) -> Ways:
    plan = Plan(workload)
    return (
        {}
        if isinstance(workload, SlowStorage)
        else {"one thread": lambda: lambda: map(workload.batch, plan)}
    )


class Batches:
    def __init__(self, workload: Workload) -> None:
        self.workload = workload

    def __getitem__(self, indices: Any) -> Any:
        return self.workload.batch(indices)


def unchanged(batch: Any) -> Any:
    return batch


def torch(workload: Workload) -> Ways:
    from torch.utils.data import DataLoader

    def make(workers: int, batched: bool) -> Epochs:
        options: dict[str, Any] = {"num_workers": workers, "persistent_workers": workers > 0}
        if workers:
            options["multiprocessing_context"] = "fork"
        if not batched:
            return DataLoader(workload, workload.batch_size, workload.shuffle, **options).__iter__
        # Workers send tensors through shared memory, and arrays through a pipe.
        convert = None if workers else unchanged
        return DataLoader(
            Batches(workload), None, sampler=Plan(workload), collate_fn=convert, **options
        ).__iter__

    return {
        f"{workers} workers, {'a task per batch' if batched else 'as usual'}": functools.partial(
            make, workers, batched
        )
        for workers, batched in itertools.product(process_counts(workload), (False, True))
    }


def drop_in(workload: Workload) -> Ways:
    """Our DataLoader, used as torch's usually is."""
    from dataworkers.torch.data import DataLoader

    def make(workers: int) -> Epochs:
        options: Any = {"num_workers": workers, "persistent_workers": workers > 0}
        return DataLoader(workload, workload.batch_size, workload.shuffle, **options).__iter__

    counts = () if workload.wave else process_counts(workload)
    return {f"{workers} workers": functools.partial(make, workers) for workers in counts}


def torchdata(workload: Workload) -> Ways:
    from torchdata import nodes

    def make(workers: int, batched: bool) -> Epochs:
        node = nodes.ParallelMapper(
            nodes.IterableWrapper(Plan(workload, batched)),
            workload.batch if batched else workload.__getitem__,
            workers,
            method="process" if workload.processes else "thread",
            multiprocessing_context="fork" if workload.processes else None,
        )
        if not batched:
            node = nodes.Mapper(nodes.Batcher(node, workload.batch_size, drop_last=False), collate)
        return nodes.Loader(node).__iter__

    return _each(make, workload, workload.workers)


def grain(workload: Workload) -> Ways:
    import grain

    def make(workers: int, batched: bool) -> Epochs:
        plan = Plan(workload, batched)

        def epoch() -> Iterable[Any]:
            tasks = grain.MapDataset.source(list(plan))
            dataset = tasks.map(workload.batch if batched else workload.__getitem__)
            ahead = workers * (4 if batched else 32)
            dataset = dataset.to_iter_dataset(grain.ReadOptions(workers, ahead))
            return dataset if batched else dataset.batch(workload.batch_size, batch_fn=collate)

        return epoch

    return {} if workload.processes else _each(make, workload, workload.workers)


def spdl(workload: Workload) -> Ways:
    from spdl.pipeline import PipelineBuilder

    def make(workers: int, batched: bool) -> Epochs:
        plan = Plan(workload, batched)

        def epoch() -> Iterator[Any]:
            task = workload.batch if batched else workload.__getitem__
            builder = (
                PipelineBuilder()
                .add_source(plan)
                .pipe(task, concurrency=workers, output_order="input")
            )
            if not batched:
                builder = builder.aggregate(workload.batch_size).pipe(collate)
            pipeline = builder.add_sink(8).build(num_threads=workers + (not batched))
            with pipeline.auto_stop():
                yield from pipeline

        return epoch

    return {} if workload.processes else _each(make, workload, filter(None, workload.workers))


def _each(make: Callable[[int, bool], Epochs], workload: Workload, counts: Iterable[int]) -> Ways:
    return {
        label(workers, batched, workload.processes): functools.partial(make, workers, batched)
        for workers, batched in itertools.product(counts, grains(workload))
    }


LIBRARIES: dict[str, Callable[[Workload], Ways]] = {
    "dataworkers": dataworkers,
    "the drop-in": drop_in,
    "torch": torch,
    "torchdata": torchdata,
    "Grain": grain,
    "SPDL": spdl,
    "ours on threads": on_threads,
    "plain loop": plain_loop,
    "two bare threads": bare_threads,
}
