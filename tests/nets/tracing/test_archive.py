import io
import json
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from chains import bits, exported, reloaded, saved, trace
from support import ROOT

import dataworkers as dw
from dataworkers.nets.tracing import archive

X = np.arange(24, dtype=np.float32).reshape(6, 4)
WEIGHTS = np.asfortranarray(np.arange(400, dtype=np.float32).reshape(4, 100))


def floor(x):
    return np.clip(x - X[1], 0, float("inf"))


def stored(batch, inner=floor):
    """Never change it: tests/fixtures/net-1.zip is what a user of an earlier release has."""
    x = inner(batch["x"])
    x[:, ::2] *= 0.5
    return {"scores": x @ WEIGHTS, "rest": (np.pad(x, 1).sum(1), batch["y"][:, None] > 2)}


@pytest.fixture(scope="module")
def net():
    inner = trace(floor, X)
    return trace(lambda batch: stored(batch, inner), {"x": X, "y": X[:, 0]})


def members_of(content):
    with zipfile.ZipFile(io.BytesIO(content)) as opened:
        return {name: opened.read(name) for name in opened.namelist()}


def zipped(members, reseal=False, compression=zipfile.ZIP_STORED):
    if reseal:
        rest = {name: content for name, content in members.items() if name != "manifest.json"}
        manifest = json.dumps({"format": 1, "sha256": archive.digest(rest)})
        members = {**members, "manifest.json": manifest}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as opened:
        for name, content in members.items():
            opened.writestr(name, content)
    return io.BytesIO(buffer.getvalue())


def test_an_archive_of_format_1_still_loads_and_saves_alike():
    path = ROOT / "tests" / "fixtures" / "net-1.zip"
    loaded, batch = dw.load(path), {"x": X[:5], "y": X[:5, 1]}
    assert bits(loaded(batch)) == bits(stored(batch))
    assert saved(loaded) == path.read_bytes()


def test_it_is_json_and_npy_and_remembers_optimize(net):
    members = members_of(saved(net))
    assert list(members) == ["manifest.json", "graph.json", "constants/0.npy", "constants/1.npy"]
    assert np.array_equal(np.load(io.BytesIO(members["constants/1.npy"])), WEIGHTS)
    workspace = dw.Workspace()
    workspace.update(x=X, y=X[:, 0])
    workspace.run(reloaded(net.optimize(keep=["pad_with"])))
    assert set(workspace) == {"x", "y", "pad_with", "scores", "rest_0", "rest_1"}


def test_a_failed_save_leaves_the_old_file(net, tmp_path, monkeypatch):
    (tmp_path / "net.zip").write_bytes(b"old")
    monkeypatch.setattr("os.fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        net.save(tmp_path / "net.zip")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_queue_op_or_a_call_is_named(tmp_path):
    queued, calling = dw.Net(), trace(lambda x: x + 1, X)
    queued.dequeue(dw.Loader(X, name="rows"), "x")
    calling.call(np.sort, "output", "sorted")
    with pytest.raises(ValueError, match=r"x = dequeue\('rows'\)"):
        queued.save(io.BytesIO())
    with pytest.raises(ValueError, match=r"sorted = sort\(output\)"):
        calling.export(tmp_path / "net.py")


def test_bad_archives_are_refused_with_the_cause(net, monkeypatch):
    content = saved(net)
    members = members_of(content)
    for file, cause in [
        (io.BytesIO(content[:-30]), "truncated"),
        (io.BytesIO(b""), "not a saved net"),
        (
            zipped({**members, "graph.json": members["graph.json"].replace(b"0.5", b"0.6")}),
            "checksum",
        ),
        (zipped({"manifest.json": '{"format": 2}'}), "newer.*upgrade"),
        (zipped({**members, "graph.json": b" " * 2**23}), "at most 4,194,304 bytes of JSON"),
        (zipped({**members, "big": bytes(2**20)}, True, zipfile.ZIP_DEFLATED), "compressed"),
    ]:
        with pytest.raises(ValueError, match=cause):
            dw.load(file)
    for limit, cause in {
        "MOST_OPS": "1 ops",
        "MOST_DEPTH": "1 levels",
        "MOST_BYTES": "1 bytes",
    }.items():
        with monkeypatch.context() as patch:
            patch.setattr(archive, limit, 1)
            for attempt in (lambda: saved(net), lambda: dw.load(io.BytesIO(content))):
                with pytest.raises(ValueError, match=cause):
                    attempt()


def test_damaged_bytes_are_refused_or_change_nothing(net):
    content, rng = saved(net), random.Random(0)
    refused = 0
    for _ in range(400):
        damaged = bytearray(content)
        damaged[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
        try:
            assert saved(dw.load(io.BytesIO(damaged))) == content
        except ValueError:
            refused += 1
    assert refused > 300


CODE = "x'''\"\"\"\n{0}\\\rraise SystemExit(1) #"


def test_a_graph_that_was_edited_and_resealed_is_refused_or_stays_data(net, tmp_path):
    def places(node):
        keys = node if type(node) is dict else range(len(node)) if type(node) is list else ()
        for key in keys:
            yield node, key
            yield from places(node[key])

    members, rng, loaded = members_of(saved(net)), random.Random(0), 0
    values = [
        None,
        True,
        -1,
        0,
        2**62,
        1.5,
        CODE,
        "x",
        "add",
        "|O",
        [],
        [CODE],
        {},
        {"float": CODE},
    ]
    for _ in range(500):
        graph = json.loads(members["graph.json"])
        node, key = rng.choice(list(places(graph)))
        node[key] = rng.choice(values)
        try:
            edited = dw.load(zipped({**members, "graph.json": json.dumps(graph).encode()}, True))
        except ValueError:
            continue
        loaded += 1
        assert dw.same_graph(edited, reloaded(edited))
        assert callable(exported(edited, tmp_path))
        assert "\nraise" not in (tmp_path / "exported.py").read_text()
    assert 20 < loaded < 250


def test_an_op_on_numbers_alone_is_not_worked_out():
    members = members_of(saved(trace(lambda x: x**3, X)))
    edited = members["graph.json"].replace(b'["x",3]', b"[10,1000000000]")
    with pytest.raises(ValueError, match="needs an array"):
        dw.load(zipped({**members, "graph.json": edited}, True))


def test_any_name_stays_data_in_an_export(tmp_path):
    def fn(batch):
        return {key: value + 1 for key, value in batch.items()}

    batch = dict.fromkeys([CODE, "np", "_check", "class", "float", "é", 7], X)
    net = trace(fn, batch)
    net.name = CODE
    assert bits(exported(net, tmp_path)(batch)) == bits(fn(batch))


def test_an_export_runs_where_only_numpy_is_installed(net, tmp_path):
    net.export(tmp_path / "serving.py")
    site = Path(np.__file__).parent.parent
    for package in site.glob("numpy*"):
        (tmp_path / package.name).symlink_to(package)
    program = """
import importlib.util, numpy as np, serving
assert importlib.util.find_spec("dataworkers") is None
x = np.arange(12, dtype="f4").reshape(3, 4)
print(serving.forward({"x": x, "y": x[:, 0]})["scores"].tobytes().hex())"""
    output = subprocess.check_output(
        [sys.executable, "-ES", "-c", program], cwd=tmp_path, text=True
    )
    assert output.strip() == net.optimize()({"x": X[:3], "y": X[:3, 0]})["scores"].tobytes().hex()
