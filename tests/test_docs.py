"""Each page's Python blocks run as one program, its links resolve, and its signatures are true."""

import dataclasses
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support import ENVIRONMENT, ROOT, installed

import dataworkers.caffe2

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.M | re.S)
API = ROOT / "docs" / "reference" / "api.md"
MODULES = [
    "dataworkers",
    *(f"dataworkers.{name}" for name in ("formats", "images", "keras", "testing")),
    "dataworkers.torch.data",
    *(f"dataworkers.caffe2.{m.name}" for m in pkgutil.iter_modules(dataworkers.caffe2.__path__)),
]
ALIAS = "dataworkers.torch"  # it only has another name for the drop-in
# Users never construct the first, whose fields are listed one by one. The second is an alias.
WITHOUT_SIGNATURE = {"Stats", "StatefulDataLoader"}


def name(page):
    return str(page.relative_to(ROOT))


def links_of(page):
    """Each link within the repository, as its file and its anchor."""
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        yield (page.parent / file if file else page).resolve(), anchor


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=name)
def test_the_code_runs(page, tmp_path):
    program = "\n".join(BLOCK.findall(page.read_text()))
    for library in re.findall(r"^(?:import|from) (\w+)", program, re.M):
        installed(library)
    (tmp_path / "page.py").write_text(program)
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, env=ENVIRONMENT)
    assert done.returncode == 0


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_links_lead_somewhere(page):
    for target, anchor in links_of(page):
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in links_of(ROOT / "README.md")}
    assert [page for page in (ROOT / "docs").rglob("*.md") if page.resolve() not in linked] == []


def entries_of(reference, module):
    """Each name in a module's section, with its parameters as text, or None if it has none.

    An entry is a list item that begins with names in backticks, followed by a colon.
    """
    section = reference.split(f"\n## {module}\n")[1].split("\n## ")[0]
    entries = {}
    for names in re.findall(r"^- ((?:`[^`]+`,?\s*)+):", section, re.M):
        for entry in re.findall(r"`([^`]+)`", names):
            path, bracket, parameters = " ".join(entry.split()).partition("(")
            entries[path] = parameters.removesuffix(")") if bracket else None
    return entries


def members_of(cls, others):
    """The public methods and properties that are ours, and not those of another listed class."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("dataworkers")]
    foreign = [base for base in cls.__mro__ if base not in ours]
    return {
        key
        for base in ours
        if base is cls or base not in others
        for key, value in vars(base).items()
        if not key.startswith("_") or key == "__call__"
        if callable(value) or hasattr(value, "__get__")
        if not any(key in vars(other) for other in foreign)
    }


def public_names(module):
    """Each name that needs an entry, with what it refers to."""
    others = [value for value in vars(dataworkers).values() if inspect.isclass(value)]
    names = {}
    for key in module.__all__:
        value = getattr(module, key)
        is_alias = any(value is earlier for earlier in names.values())
        names[key] = value
        if inspect.isclass(value) and not is_alias and not issubclass(value, Exception):
            members = members_of(value, others)
            if key in WITHOUT_SIGNATURE:
                members |= {field.name for field in dataclasses.fields(value)}
            elif dataclasses.is_dataclass(value) or issubclass(value, tuple):
                members -= set(inspect.signature(value).parameters)  # which the signature shows
            names |= {f"{key}.{member}": getattr(value, member, None) for member in members}
    return names


def parameters_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [(parameter.name, parameter.kind, repr(parameter.default)) for parameter in parameters]


def faults_of(reference, module):
    entries, names = entries_of(reference, module), public_names(importlib.import_module(module))
    faults = [f"{key} is missing" for key in sorted(names.keys() - entries.keys())]
    faults += [f"{key} is not public" for key in sorted(entries.keys() - names.keys())]
    for key in sorted(names.keys() & entries.keys()):
        value, stated = names[key], entries[key]
        is_exception = inspect.isclass(value) and issubclass(value, Exception)
        actual = None
        if callable(value) and not is_exception and key not in WITHOUT_SIGNATURE:
            actual = parameters_of(value)[1:] if "." in key else parameters_of(value)  # no self
        if actual != (None if stated is None else parameters_of(eval(f"lambda {stated}: 0"))):
            faults.append(f"{key} has another signature")
    return faults


def test_the_reference_has_a_section_for_each_public_module():
    assert sorted(re.findall(r"^## (.*)", API.read_text(), re.M)) == sorted([*MODULES, ALIAS])


@pytest.mark.parametrize("module", [module for module in MODULES if "keras" not in module])
def test_the_reference_has_every_signature(module):
    if "torch" in module:
        installed("torch")
    assert faults_of(API.read_text(), module) == []


def test_the_reference_has_the_names_of_the_torch_package():
    installed("torch")
    module = importlib.import_module(ALIAS)
    assert list(entries_of(API.read_text(), ALIAS)) == module.__all__ == ["DataLoader", "causal_lm"]
    assert module.DataLoader is module.data.DataLoader


def test_the_reference_has_every_signature_for_keras(monkeypatch):
    """With a stand-in for Keras, which takes seconds to import and gives only a base class."""
    base = type("PyDataset", (), {"on_epoch_begin": None, "on_epoch_end": None})
    keras = SimpleNamespace(utils=SimpleNamespace(PyDataset=base))
    monkeypatch.setitem(sys.modules, "keras", keras)
    try:
        assert faults_of(API.read_text(), "dataworkers.keras") == []
    finally:
        sys.modules.pop("dataworkers.keras", None)
        vars(dataworkers).pop("keras", None)


@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [
        ("`Loader.stop(timeout=5.0)`", "`Loader.stop(timeout=6.0)`", "Loader.stop has another"),
        ("`Fetcher(fn, *, copy=True)`", "`Fetcher(fn, copy=True)`", "Fetcher has another"),
        ("`Shards(files, read=None,", "`Shards(read, files=None,", "Shards has another"),
        ("`load(file)`", "`load(path)`", "load has another"),
        ("`load(file)`", "`load`", "load has another"),
        ("`Loader.batch_size`", "`Loader.batch_size()`", "Loader.batch_size has another"),
        ("- `rng()`", "rng", "rng is missing"),
        ("- `Loader.rewind()`", "rewind", "Loader.rewind is missing"),
        ("- `Info.origins`", "origins", "Info.origins is missing"),
        ("`Stats.name`, ", "", "Stats.name is missing"),
        ("`rng()`", "`rng()`, `seed()`", "seed is not public"),
    ],
)
def test_a_wrong_reference_is_noticed(right, wrong, fault):
    [found] = faults_of(API.read_text().replace(right, wrong), "dataworkers")
    assert found.startswith(fault)
