"""`split`: sources that share no row."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataworkers.assembly import nest, tables
from dataworkers.assembly.axes import Axes
from dataworkers.assembly.checksums import checksum
from dataworkers.assembly.memory import Recycler
from dataworkers.core.checks import check_flag, uint64
from dataworkers.core.functions import getitems_of
from dataworkers.core.permutation import Permutation, Use, make_key
from dataworkers.core.results import Origin, origins_in
from dataworkers.options import Options
from dataworkers.sources.cached import Cached
from dataworkers.sources.gather import gathering_pipeline
from dataworkers.sources.pipeline import Pipeline
from dataworkers.sources.recognise import indexed_form
from dataworkers.sources.shards import Shards

Numbers = NDArray[np.int64]


def split(
    source: Any,
    fractions: Sequence[float],
    *,
    seed: int = 0,
    shuffle: bool = True,
    by: Any = None,
    stratify: Any = None,
) -> list[Any]:
    """Divide an indexed source or `Shards` into parts that are the same in every run and rank.

    `SlidingWindows` are divided by whole series, or in time with `shuffle=False`.

    Args:
        fractions: Each part's share of the rows. They sum to 1.
        shuffle: If false, the parts are consecutive.
        by: Rows with the same key stay together. It is a field's name or position, a function of
            the sample, or a list with each row's key.
        stratify: Each part gets its share of every class, which is given as `by` is.
    """
    shares, seed = _checked_fractions(fractions), uint64("seed", seed)
    check_flag("shuffle", shuffle)
    if isinstance(source, Shards) and not isinstance(by, str | None):
        raise TypeError(f"on Shards, by must be the name of a column, not {type(by).__name__}")
    if hasattr(type(source), "__dataworkers_split__"):
        if stratify is not None:
            raise TypeError(f"stratify is not for {type(source).__name__}; leave it out")
        return list(source.__dataworkers_split__(shares, seed=seed, shuffle=shuffle, by=by))
    if isinstance(source, Cached) and hasattr(type(source.source), "__dataworkers_split__"):
        raise TypeError(
            f"the items of a {type(source.source).__name__} may overlap, so split it first, and "
            "then give each part to dw.Cached"
        )
    if (dataset := indexed_form(source)) is None:
        raise TypeError(
            f"split takes an indexed source or dw.Shards, not a {type(source).__name__}; of a Mix, "
            "split the members"
        )
    count, places = len(dataset), list[range | Numbers]()
    if by is None and stratify is None:
        order = Permutation(count, make_key(Use.ORDER, seed)) if shuffle else None
        places += itertools.starmap(range, itertools.pairwise(cuts_of(shares, count).tolist()))
    else:
        groups = np.arange(count) if by is None else _keys(dataset, "by", by)
        classes = None if stratify is None else _keys(dataset, "stratify", stratify)
        order, homes = None, assign_parts(groups, shares, seed, shuffle, classes=classes)
        places += (np.flatnonzero(homes == part) for part in range(len(shares)))
    for own, share in zip(places, shares, strict=True):
        if not len(own):
            units = "rows" if by is None else "rows and their keys"
            raise ValueError(
                f"a part of {share} would be empty, as the {count} {units} are too few"
            )
    return [SplitPart(dataset, _ChosenRows(own, order)) for own in places]


def _checked_fractions(fractions: Sequence[float]) -> list[float]:
    given = list(fractions) if isinstance(fractions, Iterable) else []
    are_positive = all(isinstance(share, Real) and float(share) > 0 for share in given)
    if not (are_positive and math.isclose(sum(given), 1, abs_tol=1e-6)):
        raise ValueError(
            f"fractions must be above 0 and sum to 1, as [0.9, 0.1] do, not {fractions!r}"
        )
    return list(map(float, given))


def cuts_of(fractions: list[float], size: int | Numbers) -> Numbers:
    """Where each part of `range(size)` begins, and where the last ends, along axis 0."""
    edges = np.array([0, *itertools.accumulate(fractions[:-1]), 1]).clip(0, 1)
    cuts: Numbers = np.multiply.outer(edges, size).round().astype(np.int64)
    return cuts


def assign_parts(
    groups: Numbers,
    fractions: list[float],
    seed: int,
    shuffle: bool,
    weights: Numbers | None = None,
    classes: Numbers | None = None,
) -> Numbers:
    """The part of each row, given the numbers of its group and its class.

    The groups of a class are laid end to end, and each goes to the part in which it then lies.
    """
    sizes = np.bincount(groups, weights)
    labels = np.zeros(len(sizes), np.int64)
    if classes is not None:
        labels[groups] = classes
        if len(mixed := np.flatnonzero(labels[groups] != classes)):
            raise ValueError(
                f"row {mixed[0]} shares its key in by with a row of another class; give stratify "
                "one class for all the rows of a key, or leave it out"
            )
    order, turns = np.arange(len(sizes)), np.arange(labels.max(initial=0) + 1)
    if shuffle:
        order = Permutation(len(order), make_key(Use.ORDER, seed)).at(order)
        turns = Permutation(len(turns), make_key(Use.ORDER, seed)).at(turns)
    order = order[np.argsort(labels[order], kind="stable")]
    sizes, labels, totals = sizes[order], labels[order], np.bincount(labels, sizes)
    before = np.cumsum(sizes) - sizes - (np.cumsum(totals) - totals)[labels]
    # Each class rounds at another point, or many small ones would all miss the smaller parts.
    positions = (before + sizes * (turns[labels] + 0.5) / len(turns)) / totals[labels]
    homes = np.empty(len(order), np.int64)
    homes[order] = np.searchsorted(np.cumsum(fractions[:-1]), positions, "right")
    return homes[groups]


def _keys(dataset: Any, option: str, given: Any) -> Numbers:
    """A number for each row, which is the same for rows that have the same key."""
    samples = (dataset[index] for index in range(len(dataset)))
    if callable(given):
        return numbered(map(given, samples))
    if isinstance(given, (str, int)):
        has_columns = hasattr(type(dataset), "__dataworkers_column__")
        column = dataset.__dataworkers_column__(given) if has_columns else None
        if column is None:
            return numbered(_field(sample, option, given) for sample in samples)
        given = column
    if len(given) != len(dataset):
        raise ValueError(f"{option} has {len(given)} keys, but the source has {len(dataset)} rows")
    keys = tables.exact_array(given, (option,)) if tables.is_table(given) else given
    return numbered(keys.tolist() if nest.is_array(keys) else keys)


def _field(sample: Any, option: str, key: str | int) -> Any:
    try:
        return sample[key]
    except (LookupError, TypeError, ValueError):
        found = nest.structure_of(sample).outline()
        raise ValueError(f"{option}={key!r} names no field of the samples, {found}") from None


def numbered(keys: Iterable[Any]) -> Numbers:
    """Number the distinct keys in the order in which they first come."""
    numbers: dict[Any, int] = {}
    return np.fromiter((numbers.setdefault(_plain(k), len(numbers)) for k in keys), np.int64)


def _plain(key: Any) -> Any:
    """Make a key that a dict finds by its value. A dict finds a tensor or NaN only by identity."""
    if type(key) in (int, str):
        return key
    key = key.tolist() if hasattr(key, "tolist") else key
    if isinstance(key, (list, tuple)):
        return tuple(map(_plain, key))
    return None if isinstance(key, float) and math.isnan(key) else key


@dataclass(frozen=True, eq=False)
class _ChosenRows:
    """The indices at some places of a shuffle, or with no `order` those places themselves."""

    places: range | Numbers
    order: Permutation | None

    def one(self, index: int) -> int:
        place = int(self.places[index])
        return place if self.order is None else self.order.item(place)

    def many(self, indices: Numbers) -> Numbers:
        own = self.places
        places = indices + own.start if isinstance(own, range) else own[indices]
        return places if self.order is None else self.order.at(places)

    def origin(self, inner: Callable[[int], Origin], index: int) -> Origin:
        return inner(self.one(index))


class SplitPart:
    """Some rows of an indexed `source`."""

    __dataworkers_digest__ = 0  # of which rows those are

    def __init__(self, source: Any, chosen: _ChosenRows) -> None:
        self.source, self._chosen = source, chosen
        spread = np.arange(0, len(self), len(self) // 256 + 1)
        self.__dataworkers_digest__ = checksum(chosen.many(spread))

    @property
    def indices(self) -> Numbers:
        """The index in the source of each of its rows."""
        return self._chosen.many(np.arange(len(self)))

    def __len__(self) -> int:
        return len(self._chosen.places)

    def __getitem__(self, index: int) -> Any:
        return self.source[self._chosen.one(index)]

    @property
    def __getitems__(self) -> Callable[[list[int]], Any] | None:
        """The source's own, for its indices, if it has one."""
        getitems = getitems_of(self.source)
        return getitems and (lambda indices: getitems(list(map(self._chosen.one, indices))))

    @property
    def __dataworkers_wrapped__(self) -> Any:
        return self.source

    @property
    def __dataworkers_holds__(self) -> dict[str, object]:
        return {"source": self.source}

    def __dataworkers_source__(self, options: Options) -> Pipeline:
        return gathering_pipeline(options, self)

    @property
    def __dataworkers_gathers__(self) -> bool:
        is_ours = hasattr(type(self.source), "__dataworkers_gathers__")
        return is_ours and bool(self.source.__dataworkers_gathers__)

    def __dataworkers_locate__(self, indices: Numbers) -> Any:
        return self.source.__dataworkers_locate__(self._chosen.many(indices))

    def __dataworkers_gather__(self, rows: Numbers, axes: Axes, memory: Recycler) -> Any:
        return self.source.__dataworkers_gather__(rows, axes, memory)

    def __dataworkers_origins__(self) -> Callable[[int], Origin]:
        return partial(self._chosen.origin, origins_in(self.source))
