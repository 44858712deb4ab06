"""The rules of docs/architecture.md, checked on the package's source text."""

import ast
import functools
import graphlib
import runpy
from collections import Counter, defaultdict

from support import ROOT

PACKAGE = ROOT / "dataworkers"
MODULES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
LAYERS = [
    "errors", "core", "formats", "environment", "assembly", "hazards", "device", "batching",
    "options", "streams", "work", "state", "rows", "indexed", "sources", "stats", "executors",
    "tuning", "engine", "info", "loader",
    "testing", "images", "nets", "coordination", "caffe2", "torch", "keras", "__init__",
]  # fmt: skip


def layer_of(path):
    return path.parts[0].removesuffix(".py")


@functools.cache
def walked(tree):
    return list(ast.walk(tree))


def nodes(tree, *kinds):
    return [node for node in walked(tree) if isinstance(node, kinds)]


def imports(tree):
    """The full names that it imports, also within functions or only for a type checker."""
    for node in nodes(tree, ast.Import, ast.ImportFrom):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        yield from (prefix + alias.name for alias in node.names)


def own_imports():
    """The path of a module, and the parts of a name that it imports from the package."""
    for path, tree in MODULES.items():
        names = [name.split(".") for name in imports(tree)]
        yield from ((path, name[1:]) for name in names if name[0] == "dataworkers")


def test_imports_point_one_way():
    pairs = {(layer_of(path), name[0]) for path, name in own_imports()}
    assert ("engine", "core") in pairs
    assert [pair for pair in pairs if LAYERS.index(pair[1]) > LAYERS.index(pair[0])] == []


def test_no_modules_import_each_other_in_a_cycle():
    modules = {path.with_suffix("").parts for path in MODULES}
    graph = defaultdict(set)
    for path, name in own_imports():
        graph[path.with_suffix("").parts] |= {tuple(name), tuple(name[:-1])} & modules
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 100


def test_protocols_are_small():
    sizes = {
        node.name: sum(
            isinstance(own, ast.FunctionDef | ast.AnnAssign | ast.Assign) for own in node.body
        )
        for tree in MODULES.values()
        for node in nodes(tree, ast.ClassDef)
        if "Protocol" in map(ast.unparse, node.bases)
    }
    # Five of a link's are for other threads, which watch and end its process.
    assert [name for name, size in sizes.items() if size > 6] == ["RemoteWorker"]


def test_pure_logic_knows_nothing_of_threads():
    users = {
        path.as_posix()
        for path, tree in MODULES.items()
        if any(name.split(".")[0] in ("threading", "queue") for name in imports(tree))
    }
    assert "engine/prefetch.py" in users
    pure = ("assembly/", "batching/", "work/", "rows/", "indexed/", "state/", "engine/epochs")
    # Two workers may copy one image, and the schedule takes records from a read that blocks.
    assert {p for p in users if p.startswith(pure)} == {"assembly/images.py", "rows/reading.py"}


def test_nets_know_nothing_of_the_engine():
    used = {name[0] for path, name in own_imports() if layer_of(path) == "nets"}
    assert used == {"nets", "assembly", "errors", "core", "environment", "hazards"}


def test_nothing_outside_sources_asks_what_kind_a_source_is():
    """They cannot name a kind's class."""
    used = {
        (layer_of(path), name[1])
        for path, name in own_imports()
        if name[0] == "sources" and layer_of(path) not in ("sources", "__init__")
    }
    assert {pair for pair in used if pair[1] != "pipeline"} == {
        ("loader", "recognise"),
        ("coordination", "fetcher"),  # it makes one, as a user would
        ("torch", "fetcher"),  # a trainer cannot divide one
    }


# Those of tensors and named tuples, which some of our own happen to share.
OF_OTHER_LIBRARIES = {"_base", "_values", "_fields", "_version"}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def defined_in(tree):
    stored = [n for n in nodes(tree, ast.Attribute, ast.Name) if isinstance(n.ctx, ast.Store)]
    names = {node.attr if isinstance(node, ast.Attribute) else node.id for node in stored}
    return names | {node.name for node in nodes(tree, ast.FunctionDef, ast.ClassDef)}


def test_no_module_uses_the_private_names_of_another():
    """A subclass may use its base's, through `self`."""
    assert [name for _, name in own_imports() if is_private(name[-1])] == []
    everywhere = set().union(*map(defined_in, MODULES.values()))
    used = [
        (path.as_posix(), ast.unparse(node))
        for path, tree in MODULES.items()
        for foreign in [everywhere - defined_in(tree) - OF_OTHER_LIBRARIES]
        for node in nodes(tree, ast.Attribute)
        if is_private(node.attr) and node.attr in foreign
        if ast.unparse(node.value) not in ("self", "super()")
    ]
    assert used == []


def test_no_two_classes_share_a_name():
    names = Counter(node.name for tree in MODULES.values() for node in nodes(tree, ast.ClassDef))
    # Programs for Caffe2 need theirs under its own name.
    assert {name for name, count in names.items() if count > 1} == {"Net"}


def test_each_mutant_of_the_stress_check_still_has_its_place():
    mutants = runpy.run_path(str(ROOT / "stress" / "mutants.py"))["MUTANTS"]
    assert len({mutant.name for mutant in mutants}) == len(mutants)
    for name, file, right, _, tests in mutants:
        assert (PACKAGE / file).read_text().count(right) == 1, f"update the mutant {name}"
        for test in tests.split():
            assert (ROOT / "tests" / test.partition("::")[0]).exists(), f"update the mutant {name}"
