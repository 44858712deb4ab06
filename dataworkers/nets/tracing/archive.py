"""A graph as a zip of JSON and .npy files. docs/reference/tracing.md describes the format."""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import math
import os
import secrets
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from dataworkers.nets.tracing import functions, structures
from dataworkers.nets.tracing.graph import Constant, Graph, Op, Operand, Type
from dataworkers.nets.tracing.inference import typed

FORMAT = 1
MOST_BYTES, MOST_JSON_BYTES, MOST_OPS, MOST_DEPTH = 2**31, 2**22, 10_000, 32

File = str | os.PathLike[str] | IO[bytes]
Json = Any  # What a file holds is unknown until it has been checked.


class _Refused(ValueError):
    """An error whose message is meant for the user, so `load` passes it on unchanged."""


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Open a file that replaces `path` when the block ends without an error.

    Whatever happens, `path` is left as it was or holds all that was written.
    """
    target = Path(path).resolve()
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except FileNotFoundError as error:
        raise FileNotFoundError(error.errno, "no such folder", str(target.parent)) from None
    finally:
        partial.unlink(missing_ok=True)


def save(graph: Graph, keep: tuple[str, ...] | None, file: File) -> None:
    """Write a graph as an archive. `keep` is None unless the net is optimised."""
    constants: dict[Constant, int] = {}
    net = _describe(graph, constants)
    _check_limits(sum(each.array.nbytes for each in constants))  # This spares a huge copy.
    described = {"net": net, "keep": keep, "constants": [each.key[:3] for each in constants]}
    members = {"graph.json": json.dumps(described, separators=(",", ":")).encode()}
    for constant, number in constants.items():
        header = _header(*constant.key[:3])
        members[f"constants/{number}.npy"] = header + constant.array.tobytes("A")
    manifest = json.dumps({"format": FORMAT, "sha256": digest(members)})
    members = {"manifest.json": manifest.encode(), **members}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            entry = zipfile.ZipInfo(name)  # It is dated 1980, so the bytes depend on the net alone.
            entry.create_system, entry.external_attr = 3, 0o644 << 16
            archive.writestr(entry, content)
    _check_limits(buffer.tell(), len(members["graph.json"]), net)
    if hasattr(file, "write"):
        file.write(buffer.getvalue())
    else:
        with replacing(file) as opened:
            opened.write(buffer.getbuffer())


def digest(members: dict[str, bytes]) -> str:
    digests = (hashlib.sha256(content).digest() for content in members.values())
    return hashlib.sha256(b"".join(digests)).hexdigest()


def _header(dtype: str, shape: tuple[int, ...], fortran: bool) -> bytes:
    """A .npy header. Our own is the same under every NumPy, so `load` compares and never parses."""
    text = f"{{'descr': '{dtype}', 'fortran_order': {fortran}, 'shape': {shape}}}"
    text += " " * (-(len(text) + 11) % 64) + "\n"
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text.encode()


def _describe(graph: Graph, constants: dict[Constant, int]) -> dict[str, object]:
    """The graph as JSON. Each new constant is added to `constants` with its number."""

    def operand(value: Operand) -> object:
        if isinstance(value, Constant):
            return {"constant": constants.setdefault(value, len(constants))}
        if isinstance(value, (float, complex)):
            return {type(value).__name__: repr(value)}
        return value

    nests = [structures.describe(graph.takes), structures.describe(graph.gives)]
    for nest in nests:
        structures.rebuild(nest)  # This raises for keys that JSON would change.
    return {
        "name": graph.name,
        "inputs": [[name, kind.dtype.str, kind.fixed_sizes] for name, kind in graph.inputs.items()],
        "ops": [
            {
                "function": op.function,
                "operands": list(map(operand, op.operands)),
                "options": op.options,
                "outputs": [[value.name, str(value.dtype)] for value in op.results],
                "net": op.graph and _describe(op.graph, constants),
            }
            for op in graph.ops
        ],
        "outputs": graph.outputs,
        "takes": nests[0],
        "gives": nests[1],
    }


def _check_limits(size: int, json_size: int = 0, net: Json = None) -> None:
    level, ops, depth = [net] if net else [], 0, 0
    while level:
        ops += sum(1 + len(op["operands"]) // 4 for each in level for op in each["ops"])
        depth += 1
        level = [op["net"] for each in level for op in each["ops"] if op["net"]]
    for found, most, what in (
        (size, MOST_BYTES, "bytes"),
        (json_size, MOST_JSON_BYTES, "bytes of JSON"),
        (ops, MOST_OPS, "ops"),
        (depth, MOST_DEPTH, "levels of nets"),
    ):
        if found > most:
            raise _Refused(f"a saved net may have at most {most:,} {what}; split this one")


def load(file: File) -> tuple[Graph, tuple[str, ...] | None]:
    if not hasattr(file, "read"):
        _check_limits(os.stat(file).st_size)
        with open(file, "rb") as opened:
            return load(opened)
    content = b"".join(_pieces(cast(IO[bytes], file)))
    try:
        return _parse(content)
    except _Refused as refusal:
        raise ValueError(*refusal.args) from None
    except Exception as error:  # The bytes may be anything, so any error may come of them.
        raise ValueError(
            "this is not a saved net, or it was truncated or edited "
            f"({str(error)[:200] or repr(error)}); save it again"
        ) from error


def _pieces(file: IO[bytes]) -> Iterator[bytes]:
    size = 0
    while piece := file.read(2**24):
        size += len(piece)
        _check_limits(size)
        yield piece


def _parse(content: bytes) -> tuple[Graph, tuple[str, ...] | None]:
    archive = zipfile.ZipFile(io.BytesIO(content))
    entries = archive.infolist()
    size = sum(entry.file_size for entry in entries)
    # A later format may have no graph.json, and must still be reported as newer.
    json_names = ("manifest.json", *({"graph.json"} & set(archive.namelist())))
    _check_limits(size, max(archive.getinfo(name).file_size for name in json_names))
    manifest = json.loads(archive.read("manifest.json"))
    if manifest["format"] > FORMAT:
        raise _Refused(
            f"the net has format {manifest['format']}, which is newer than this release's format "
            f"{FORMAT}; upgrade dataworkers"
        )
    if size > len(content):
        raise ValueError("its files are compressed")
    members = {e.filename: archive.read(e) for e in entries if e.filename != "manifest.json"}
    if manifest != {"format": FORMAT, "sha256": digest(members)}:
        raise ValueError("its checksum does not match")
    described = json.loads(members["graph.json"])
    _check_limits(0, 0, described["net"])
    constants = [
        _constant(members[f"constants/{number}.npy"], *key)
        for number, key in enumerate(described["constants"])
    ]
    graph, keep = _graph(described["net"], constants), _frozen(described["keep"])
    _expect(keep is None or (type(keep) is tuple and set(keep) <= set(graph.types)), "keep")
    return graph, keep


def _expect(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"its {what} cannot be right")


def _frozen(value: Json) -> Json:
    return tuple(map(_frozen, value)) if type(value) is list else value


def _dtype(text: str) -> np.dtype[Any]:
    _expect(text in functions.DTYPES, "dtypes")
    return np.dtype(text)


def _constant(content: bytes, dtype: Json, shape: Json, fortran: Json) -> Constant:
    header = _header(dtype, tuple(shape), fortran)
    _expect(content.startswith(header), "constants")
    array = np.frombuffer(content, _dtype(dtype), offset=len(header))
    _expect(array.size == math.prod(shape), "constants")
    return Constant(array.reshape(shape, order="F" if fortran else "C"))


def _graph(described: Json, constants: list[Constant]) -> Graph:
    """Build a graph from its JSON, checking and typing every op as when it was traced."""
    types: dict[str, Type] = {}

    def define(name: Json, kind: Type) -> None:
        _expect(type(name) is str and name not in types, "names")
        types[name] = kind

    def operand(value: Json) -> Json:
        if type(value) is not dict:
            _expect(value is None or type(value) is str or functions.is_number(value), "operands")
            return value
        ((tag, content),) = value.items()
        if tag == "constant":
            return constants[content]
        return {"float": float, "complex": complex}[tag](content)

    for name, dtype, shape in described["inputs"]:
        sizes = [size for size in shape if size is not None]
        _expect(len(shape) - len(sizes) <= 1, "inputs")
        _expect(all(type(size) is int and size >= 0 for size in sizes), "inputs")
        batch_axis = shape.index(None) if None in shape else None
        define(name, Type.of(_dtype(dtype), tuple(shape), batch_axis))
    inputs, ops = dict(types), []
    for entry in described["ops"]:
        inner = _graph(entry["net"], constants) if entry["function"] == "net" else None
        options = {key: _frozen(value) for key, value in entry["options"].items()}
        outputs = dict(entry["outputs"])
        operands = tuple(map(operand, entry["operands"]))
        if inner is not None:
            _expect(all(isinstance(each, (str, Constant)) for each in operands), "operands")
        op = Op(entry["function"], operands, options, tuple(outputs), (), inner)
        ops.append(typed(op, types))
        for (name, dtype), kind in zip(outputs.items(), ops[-1].types, strict=True):
            if dtype != str(kind.dtype):
                raise _Refused(
                    f"{name!r} was saved as {dtype!r}, but NumPy {np.__version__} makes it "
                    f"{kind.dtype}; load the net under the major version of NumPy that saved it"
                )
            define(name, kind)
    takes, gives = structures.rebuild(described["takes"]), structures.rebuild(described["gives"])
    names = tuple(described["outputs"])
    _expect(takes.kind is tuple and len(takes.paths()) == len(inputs) > 0, "inputs")
    _expect(len(gives.paths()) == len(names) and set(names) <= set(types), "outputs")
    _expect(type(described["name"]) is str and bool(described["name"]), "name")
    return Graph(described["name"], inputs, tuple(ops), names, takes, gives)
