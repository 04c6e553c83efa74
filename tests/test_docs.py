"""The examples in the README, the manual, the docstrings and the notebooks all run."""

import doctest
import importlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch

import gradtx as gx
import gradtx.testing
import gradtx_adapters
from tests.support.runs import exhaustive

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_page_runs_as_a_script(page, tmp_path):
    (tmp_path / "page.py").write_text(code_of(page))
    result = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr


def test_architecture_page_quotes_the_compilers_real_output(capsys):
    page = ROOT / "docs" / "architecture.md"
    exec(code_of(page), {})
    quoted = "".join(re.findall(r"```text\n(.*?)```", page.read_text(), re.DOTALL)).splitlines()
    assert len(quoted) > 30
    assert set(quoted) <= set(capsys.readouterr().out.splitlines())


def test_docstring_examples_give_what_they_show():
    found = [
        each.name
        for package in (gx, gradtx_adapters)
        for each in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        if not each.name.endswith("olmo_core")  # It needs a package that pins an older torch.
    ]
    results = [doctest.testmod(importlib.import_module(name), extraglobs={"gx": gx, "torch": torch}) for name in found]
    assert sum(result.attempted for result in results) > 20
    assert not any(result.failed for result in results)


def test_reference_has_every_public_name():
    listed = set(re.findall(r"`(?:gradtx\.)?(\w+)", (ROOT / "docs" / "reference.md").read_text()))
    assert {name for module in (gx, gx.schedules, gradtx.testing, gradtx_adapters) for name in module.__all__} <= listed


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    links = {page: {page.parent / link for link in re.findall(r"\]\(([^)#]+)", page.read_text())} for page in PAGES}
    assert [link for found in links.values() for link in found if not link.exists()] == []
    assert set(PAGES[1:]) <= links[PAGES[0]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", [exhaustive(each) if "race" in each.stem else each for each in NOTEBOOKS], ids=lambda path: path.stem
)
def test_notebook_runs_and_draws(path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Other tests run beside it.
    notebook = nbclient.execute(nbformat.read(path, as_version=4), timeout=900)
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ()))
