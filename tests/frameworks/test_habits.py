import io
import subprocess
import sys

import pytest
from support import ROOT, optional

import dataworkers as dw


def test_tqdm_shows_the_total_or_does_without():
    tqdm = optional("tqdm").tqdm
    for source, shown in ((range(10), "3/3"), (lambda: iter(range(10)), "3it")):
        screen = io.StringIO()
        assert sum(1 for _ in tqdm(dw.Loader(source, 4), file=screen)) == 3
        assert shown in screen.getvalue()


@pytest.mark.parametrize(
    ("keyword", "advice"),
    [
        ("num_workers", "use workers"),
        ("drop_last", 'use last="drop"'),
        ("collate_fn", "use collate"),
        ("shufle", "did you mean shuffle"),
        ("xyz", "the options are batch_size"),
    ],
)
def test_a_wrong_keyword_is_told_the_right_one(keyword, advice):
    with pytest.raises(TypeError, match=advice):
        dw.Loader(range(3), **{keyword: 1})


def test_a_type_checker_sees_real_types(tmp_path):
    optional("mypy")
    program = """import dataworkers as dw
typed: dw.Loader[tuple[str, int]] = dw.Loader([("a", 1)])
plain = dw.Loader(range(3), 2)
reveal_type(typed.get())
reveal_type(next(plain.with_info())[1].step)
dw.Loader(range(3), last="omit")
dw.Loader(range(3), num_workers=2)
"""
    (tmp_path / "program.py").write_text(program)
    command = [sys.executable, "-m", "mypy", "--cache-dir", tmp_path, tmp_path / "program.py"]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.splitlines()
    assert [line.split(":")[1] for line in lines if " error: " in line] == ["6", "7"]
    assert "str, " in lines[0]
    assert lines[1].endswith('int"')
