"""Imports point one way: each layer uses only itself and those before it."""

import ast

from support import ROOT

LAYERS = [
    "errors", "checks", "scope", "messages", "position", "permutation", "launcher", "machine",
    "settings", "global_generators", "assembly", "hazards", "streams", "sources",
    "device", "sequences", "options", "work", "plan", "engine", "pipeline", "state",
    "stats", "epochs", "tuning", "remote", "lifetime",
    "feed", "loader", "testing", "tracing", "planning",
    "model", "caffe2", "torch", "keras", "__init__",
]  # fmt: skip
THREADLESS = {
    "position",
    "permutation",
    "assembly",
    "sequences",
    "work",
    "plan",
    "pipeline",
    "state",
    "epochs",
}


def imports():
    for path in (ROOT / "dataworkers").rglob("*.py"):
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
    used = {
        name.split(".")[1]
        for layer, name in imports()
        if layer in ("tracing", "planning") and name.startswith("dataworkers.")
    }
    assert used == {"tracing", "planning", "assembly", "errors", "scope"}
