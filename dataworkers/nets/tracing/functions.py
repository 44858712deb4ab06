"""What an op can be: each function's operands, options, Python source and result shape.

The source is the only definition of what an op does. It is made of nothing but this file's text
and options that passed `check`, so an archive cannot put code into it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]
Options = Mapping[str, Any]  # `_VALID` says what each option may hold.
# An index is stored in a form that JSON can hold. Each entry is a number, None, "...",
# ("slice", start, stop, step) or ("list", *numbers).
IndexEntry = int | str | tuple[str | int | None, ...] | None
Index = Sequence[IndexEntry]

UFUNCS = {
    value.__name__: value
    for value in vars(np).values()
    if isinstance(value, np.ufunc) and value.nout == 1 and value.signature is None
}
REDUCTIONS = ("sum", "prod", "mean", "std", "var", "min", "max", "any", "all", "argmin", "argmax")
DTYPES = frozenset(np.dtype(order + code).str for code in "?bBhHiIqQefdFD" for order in "<>")
WHOLE = ("slice", None, None, None)
PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def is_number(value: object) -> TypeGuard[bool | int | float | complex]:
    return type(value) in (bool, float, complex) or (type(value) is int and abs(value) < 2**1023)


def is_plain_array(value: object) -> bool:
    """Whether a value is a NumPy array or scalar with no mask, which a net would drop."""
    return isinstance(value, (np.ndarray, np.generic)) and not hasattr(value, "mask")


def literal(value: object) -> str:
    """A number or None as Python source."""
    if type(value) is complex:
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if type(value) is float and not math.isfinite(value):
        return f'float("{value}")'
    return repr(value)


def _is_int(value: object) -> TypeGuard[int]:
    return type(value) is int and abs(value) < 2**63


def _is_int_tuple(value: object) -> bool:
    return type(value) is tuple and all(map(_is_int, value))


def _is_index_entry(entry: object) -> bool:
    if type(entry) is not tuple:
        return entry is None or entry == "..." or _is_int(entry)
    if entry[:1] == ("slice",):
        return len(entry) == 4 and all(end is None or _is_int(end) for end in entry[1:])
    return entry[:1] == ("list",) and len(entry) > 1 and _is_int_tuple(entry[1:])


_VALID: dict[str, Callable[[object], bool]] = {
    "axis": lambda value: value is None or _is_int(value) or _is_int_tuple(value),
    "axes": _is_int_tuple,
    "shape": _is_int_tuple,
    "decimals": lambda value: _is_int(value) and abs(value) < 400,
    "ddof": _is_int,
    "keepdims": lambda value: type(value) is bool,
    "dtype": lambda value: type(value) is str and value in DTYPES,
    "order": lambda value: value in ("C", "F", "A", "K"),
    "mode": lambda value: value in PAD_MODES,
    "pad_width": lambda value: type(value) is tuple and all(map(_is_int_tuple, value)),
    "index": lambda value: type(value) is tuple and all(map(_is_index_entry, value)),
}


def _index_source(index: Index) -> str:
    def entry_source(entry: IndexEntry) -> str:
        if type(entry) is not tuple:
            return str(entry)
        if entry[0] == "list":
            return str(list(entry[1:]))
        ends = ["" if end is None else str(end) for end in entry[1:]]
        return ":".join(ends if ends[2] else ends[:2])

    return ", ".join(map(entry_source, index)) or "()"


def by_axis(index: Index, ndim: int) -> list[IndexEntry]:
    """An index's entry for each axis of the array."""
    entries = [entry for entry in index if entry is not None]
    at = entries.index("...") if "..." in entries else len(entries)
    missing = ndim - len(entries) + (at < len(entries))
    return [*entries[:at], *[WHOLE] * missing, *entries[at + 1 :]]


def array_of_shape(shape: Shape) -> NDArray[np.bool_]:
    """An array of any size that takes no memory, for NumPy to work out a view's shape."""
    return np.broadcast_to(np.False_, shape)


def _axis(axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis {axis} is out of range for {ndim} dimensions")
    return axis % ndim


def _broadcast(shapes: list[Shape], options: Options) -> Shape:
    return np.broadcast_shapes(*shapes)


def check_index(index: Index) -> None:
    """Refuse a list beside another list or a number, for which NumPy may move the list's axis."""
    lists = sum(map(_is_list, index))
    if lists and lists + sum(type(entry) is int for entry in index) > 1:
        raise ValueError("a list index can stand only beside slices; index in two steps")


def _is_list(entry: IndexEntry) -> TypeGuard[tuple[str | int | None, ...]]:
    return type(entry) is tuple and entry[0] == "list"


def _indexed(shapes: list[Shape], options: Options) -> Shape:
    index: Index = options["index"]
    check_index(index)

    def shape_with(in_place_of_list: slice) -> Shape:
        keys: list[Any] = []
        for entry in index:
            if isinstance(entry, tuple):
                keys.append(in_place_of_list if entry[0] == "list" else slice(*entry[1:]))
            else:
                keys.append(... if entry == "..." else entry)
        return tuple(np.shape(array_of_shape(shapes[0])[tuple(keys)]))

    whole = shape_with(slice(None))
    listed = next(filter(_is_list, index), None)
    if listed is None:
        return whole
    # Indexing by the list itself would copy. Its axis is the one that an empty slice changes.
    pairs = zip(whole, shape_with(slice(0)), strict=True)
    return tuple(size if size == emptied else len(listed) - 1 for size, emptied in pairs)


def _assigned(shapes: list[Shape], options: Options) -> Shape:
    target, value = _indexed(shapes, options), shapes[1]
    while len(value) > len(target) and value[0] == 1:
        value = value[1:]
    np.broadcast_to(array_of_shape(value), target)
    return shapes[0]


def _reduced(shapes: list[Shape], options: Options) -> Shape:
    (shape,), axis = shapes, options.get("axis")
    given = range(len(shape)) if axis is None else axis if type(axis) is tuple else (axis,)
    axes = {_axis(each, len(shape)) for each in given}
    if options.get("keepdims"):
        return tuple(1 if n in axes else size for n, size in enumerate(shape))
    return tuple(size for n, size in enumerate(shape) if n not in axes)


def _concatenated(shapes: list[Shape], options: Options) -> Shape:
    axis = _axis(options["axis"], len(shapes[0]))
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"the shapes {shapes} differ outside axis {axis}")
    return (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])


def _stacked(shapes: list[Shape], options: Options) -> Shape:
    axis = _axis(options["axis"], len(shapes[0]) + 1)
    return _concatenated([(*shape[:axis], 1, *shape[axis:]) for shape in shapes], {"axis": axis})


def _taken(shapes: list[Shape], options: Options) -> Shape:
    (shape, indices), axis = shapes, options["axis"]
    if axis is None:
        return indices
    axis = _axis(axis, len(shape))
    return (*shape[:axis], *indices, *shape[axis + 1 :])


def _padded(shapes: list[Shape], options: Options) -> Shape:
    pairs = list(zip(shapes[0], options["pad_width"], strict=True))
    if any(min(widths) < 0 for _, widths in pairs):
        raise ValueError("pad widths cannot be negative")
    return tuple(size + before + after for size, (before, after) in pairs)


def _multiplied(shapes: list[Shape], options: Options) -> Shape:
    left, right = shapes
    if not left or not right or left[-1] != right[-2 if len(right) > 1 else 0]:
        raise ValueError(f"matrices of shapes {left} and {right} cannot be multiplied")
    columns = right[-1:] if len(right) > 1 else ()
    return (*np.broadcast_shapes(left[:-2], right[:-2]), *left[-2:-1], *columns)


class Function(NamedTuple):
    """How one of NumPy's functions is written as source, and what it takes and gives.

    In `template`, {0} is an operand, {all} is all of them, and {keywords} is the options.
    """

    template: str
    operands: int | None  # None means one or more.
    shape: Callable[[list[Shape], Options], Shape]
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    keeps_dtype: bool = False


def _first(shapes: list[Shape], options: Options) -> Shape:
    return shapes[0]


def _reshaped(shapes: list[Shape], options: Options) -> Shape:
    return np.shape(array_of_shape(shapes[0]).reshape(options["shape"]))


def _transposed(shapes: list[Shape], options: Options) -> Shape:
    return np.shape(array_of_shape(shapes[0]).transpose(options["axes"]))


FUNCTIONS = {
    **{
        name: Function(
            f"np.{name}({{all}}, {{keywords}})", ufunc.nin, _broadcast, (), ("dtype", "order")
        )
        for name, ufunc in UFUNCS.items()
    },
    **{
        name: Function(
            f"{{0}}.{name}({{keywords}})", 1, _reduced, (), ("axis", "dtype", "keepdims", "ddof")
        )
        for name in REDUCTIONS
    },
    "alias": Function("{0}", 1, _first),
    "pow": Function("{0} ** {1}", 2, _broadcast),  # The operator and np.power round differently.
    "clip": Function("{0}.clip({1}, {2}, {keywords})", 3, _broadcast),
    "where": Function("np.where({all})", 3, _broadcast),
    "round": Function("{0}.round({keywords})", 1, _first, ("decimals",)),
    "full_like": Function("np.full_like({all}, {keywords})", 2, _first, ("dtype",)),
    "astype": Function("{0}.astype({keywords})", 1, _first, ("dtype", "order")),
    "contiguous": Function("np.ascontiguousarray({0})", 1, lambda shapes, _: shapes[0] or (1,)),
    "real": Function("{0}.real", 1, _first),
    "imag": Function("{0}.imag", 1, _first),
    "reshape": Function("{0}.reshape({shape})", 1, _reshaped, ("shape",), (), True),
    "transpose": Function("{0}.transpose({axes})", 1, _transposed, ("axes",), (), True),
    "getitem": Function("{0}[{index}]", 1, _indexed, ("index",), (), True),
    "setitem": Function("{0}[{index}] = {1}", 2, _assigned, ("index",), (), True),
    "take": Function("{0}.take({1}, {keywords})", 2, _taken, ("axis",), (), True),
    "pad": Function("np.pad({0}, {keywords})", 1, _padded, ("pad_width", "mode"), (), True),
    "pad_with": Function(
        "np.pad({0}, constant_values={1}, {keywords})", 2, _padded, ("pad_width",), (), True
    ),
    "concatenate": Function("np.concatenate([{all}], {keywords})", None, _concatenated, ("axis",)),
    "stack": Function("np.stack([{all}], {keywords})", None, _stacked, ("axis",)),
    "matmul": Function("np.matmul({all}, {keywords})", 2, _multiplied),
}


def can_write_in_place(name: str) -> bool:
    """Whether a function works element by element, so that its `out` may be an operand."""
    return name in UFUNCS or name == "clip"


def takes_out(name: str) -> bool:
    return can_write_in_place(name) or name in ("concatenate", "stack", "matmul")


def check(name: str, operands: int, options: Options) -> Function:
    if name not in FUNCTIONS:
        raise ValueError(f"there is no function {name!r}")
    function = FUNCTIONS[name]
    if operands != (function.operands or max(operands, 1)):
        raise ValueError(f"{name} cannot take {operands} operands")
    for key in {*options, *function.required}:
        known = key in options and key in function.required + function.optional
        if not known or not _VALID[key](options[key]):
            raise ValueError(f"{name} cannot take {key}={options.get(key)!r}")
    return function


def source(name: str, operands: Sequence[str], options: Options, out: str | None = None) -> str:
    """The op as Python, given its operands as Python."""
    template = FUNCTIONS[name].template
    if name == "pow" and operands[0].startswith("-"):
        template = "({0}) ** {1}"
    texts = {key: _option_source(key, value) for key, value in options.items()}
    keywords = [f"{key}={text}" for key, text in texts.items()] + ([f"out={out}"] if out else [])
    if not keywords:
        template = template.replace(", {keywords}", "")
    return template.format(
        *operands, all=", ".join(operands), keywords=", ".join(keywords), **texts
    )


def _option_source(key: str, value: Any) -> str:
    if key == "dtype" and np.dtype(value).isnative:
        return "bool" if value == "|b1" else f"np.{np.dtype(value).name}"
    return _index_source(value) if key == "index" else repr(value)
