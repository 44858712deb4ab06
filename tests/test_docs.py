"""Each page's Python blocks run, in order, as one program. Its links lead somewhere."""

import re
import subprocess
import sys

import pytest
from support import ENVIRONMENT, ROOT, installed

import dataworkers as dw

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.M | re.S)


def name(page):
    return page.name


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
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text()
    names = [*dw.__all__, *dw.Stats.__dataclass_fields__]
    assert [name for name in names if not re.search(rf"`{name}\b", reference)] == []
