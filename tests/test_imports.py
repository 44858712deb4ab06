"""Imports point one way: each layer uses only itself and those before it."""

import ast

from support import ROOT

PACKAGE = ROOT / "dataworkers"

LAYERS = [
    "errors", "core", "environment", "assembly", "hazards", "device", "work", "batching", "options",
    "sources", "stats", "executors", "tuning", "engine", "loader", "testing", "nets",
    "coordination", "caffe2", "torch", "keras", "moved", "__init__",
]  # fmt: skip
THREADLESS = {"assembly", "batching", "work", "sources"}


def imports(paths=None):
    for path in paths or PACKAGE.rglob("*.py"):
        layer = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from ((layer, f"{node.module}.{alias.name}") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((layer, alias.name) for alias in node.names)


def test_imports_point_one_way():
    own = [
        (layer, name.split(".")[1]) for layer, name in imports() if name.startswith("dataworkers.")
    ]
    assert own
    assert [pair for pair in own if LAYERS.index(pair[1]) > LAYERS.index(pair[0])] == []


def test_pure_logic_knows_nothing_of_threads():
    users = {layer for layer, name in imports() if name.split(".")[0] in ("threading", "queue")}
    assert "engine" in users
    assert not users & THREADLESS


def test_traced_nets_know_nothing_of_the_engine():
    paths = [*(PACKAGE / "nets").rglob("*.py")]
    used = {name.split(".")[1] for _, name in imports(paths) if name.startswith("dataworkers.")}
    assert used == {"nets", "assembly", "errors", "core"}
