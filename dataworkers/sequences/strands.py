"""What `Lanes` and `Pack` share: samples as strands of one length, woven into a grid of rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from dataworkers.assembly import nest
from dataworkers.assembly.axes import axis_per_field
from dataworkers.assembly.column import Column
from dataworkers.assembly.rebatch import Piece
from dataworkers.assembly.samples import columns_of
from dataworkers.errors import BatchError
from dataworkers.messages import Coverage
from dataworkers.sequences import fields


class Strand(NamedTuple):
    """A sample, and the length that all its sequences have."""

    place: int
    item: int
    sample: Any
    length: int
    digest: tuple[int, int] | None

    def cover(self, coverage: Coverage, whole: bool = True) -> None:
        if whole:
            coverage.spans.append((self.place, self.place + 1))
        if self.digest is not None:
            coverage.digest = max(self.digest, coverage.digest or self.digest)

    def stretch(self, start: int, stop: int) -> Any:
        """The sample with only some steps of its sequences."""
        structure = nest.structure_of(self.sample)
        values = structure.fields(self.sample)
        return structure.build([v[start:stop] if fields.is_sequence(v) else v for v in values])


def strands_of(piece: Piece) -> Iterator[Strand]:
    block, start, stop = piece
    for row in range(start, stop):
        sample, item = block.values[row], block.indices[row]
        yield Strand(block.place + row, item, sample, _length(sample, item), block.digest)


def _length(sample: Any, item: int) -> int:
    structure = nest.structure_of(sample)
    lengths = {
        path: len(value)
        for path, value in zip(structure.paths(), structure.fields(sample), strict=True)
        if fields.is_sequence(value)
    }
    if not lengths:
        raise BatchError(f"item {item} holds no sequence; {fields.NOT_A_SEQUENCE}")
    if len(set(lengths.values())) > 1:
        listed = " and ".join(f"{nest.name_field(path)} {n}" for path, n in lengths.items())
        raise BatchError(
            f"the arrays of item {item} differ in length: {listed}; Lanes and Pack need them "
            "equally long, so look anything else up through info.indices"
        )
    return next(iter(lengths.values()))


class Woven(NamedTuple):
    values: Any
    first: Any  # the first field that holds sequences
    swapped: bool  # whether that is time-major


def weave(
    samples: Sequence[Any],
    items: Sequence[int],
    starts: Sequence[tuple[int, int]],
    shape: tuple[int, int],
    axes: Any,
    others: Callable[[Column], Any],
) -> Woven:
    """Write each sample's sequences from its (row, step) on. `others` joins the other fields."""
    structure, columns = columns_of(samples, items)
    values, leads = [], []
    for column, axis in zip(columns, axis_per_field(axes, structure), strict=True):
        arrays = fields.sequences_in(column)
        if arrays is None:
            values.append(others(column))
        else:
            swapped = fields.time_major(axis, column.path)
            values.append(fields.lay_out(arrays, starts, shape, swapped, 0, column.path))
            leads.append((values[-1], swapped))
    return Woven(structure.build(values), *leads[0])
