"""The examples in the README, the manual, the docstrings and the notebooks all run."""

import doctest
import importlib
import inspect
import itertools
import multiprocessing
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
from gradtx.compiler.backends import building
from gradtx.compiler.backends.torch_backend import TorchBackend
from gradtx.config.registry import NAMED
from tests.support import pages
from tests.support.runs import exhaustive

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
SHORTER_RUNS = {
    "steps=600": "steps=100",
    "curve[600]": "curve[100]",
    't5-small", 40': 't5-small", 5',
    "250, (0.003, 0.01, 0.03, 0.1)": "50, (0.01, 0.03)",
}


def code_of(page):
    return "\n".join(block["code"] for block in pages.BLOCK.finditer(page.read_text()))


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: f"{page.parent.name}/{page.name}")
def test_page_runs_and_prints_what_it_shows(page, tmp_path, monkeypatch):
    """Each in a fresh process, forked from one that has imported torch, which takes longer than most pages."""
    monkeypatch.chdir(tmp_path)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    process = context.Process(target=pages.check, args=[page.read_text()])
    process.start()
    process.join(600)
    process.kill()
    assert process.exitcode == 0


def test_other_output_than_a_page_shows_is_noticed():
    assert pages.shows("loss 0.50 at\nstep 3: ...", "loss 0.51 at step 3: fine")
    assert not any(
        pages.shows("loss 0.50 at step 3", each) for each in ("loss 0.60 at step 3", "loss 0.50 at step 4", "")
    )


def test_architecture_page_quotes_the_compilers_real_output(capsys):
    page = ROOT / "docs" / "architecture.md"
    exec(code_of(page), {})
    quoted = "".join(re.findall(r"```text\n(.*?)```", page.read_text(), re.DOTALL)).splitlines()
    assert len(quoted) > 30
    assert set(quoted) <= set(capsys.readouterr().out.splitlines())


class ByValue(doctest.OutputChecker):
    """Processors differ in a root's last bit, which decides whether torch prints `1.` or `1.0000`."""

    NUMBER = re.compile(r"-?\d+\.\d*(?:e[-+]?\d+)?")

    def check_output(self, want, got, optionflags):
        texts = [self.NUMBER.sub("#", each).replace(" ", "") for each in (want, got)]
        wanted = [pytest.approx(float(each), 2e-4, 1.1e-4 * ("e" not in each)) for each in self.NUMBER.findall(want)]
        is_close = texts[0] == texts[1] and list(map(float, self.NUMBER.findall(got))) == wanted
        return is_close or super().check_output(want, got, optionflags)


def test_docstring_examples_give_what_they_show():
    # These import a package that pins an older torch, or that changes torch.
    left_out = {"olmo_core", "axolotl", "torchtitan"}
    found = [
        ".".join([package.__name__, *path.relative_to(package.__path__[0]).with_suffix("").parts]).removesuffix(
            ".__init__"
        )
        for package in (gx, gradtx_adapters)
        for path in sorted(Path(package.__path__[0]).rglob("*.py"))
        if not left_out & {path.stem, path.parent.name}
    ]
    finder, runner = doctest.DocTestFinder(), doctest.DocTestRunner(ByValue(), verbose=False)
    modules = map(importlib.import_module, found)
    results = [
        runner.run(test) for each in modules for test in finder.find(each, extraglobs={"gx": gx, "torch": torch})
    ]
    assert sum(result.attempted for result in results) > 20
    assert not any(result.failed for result in results)


def test_reference_has_every_public_name():
    page = (ROOT / "docs/reference/api.md").read_text()
    listed = set(re.findall(r"^::: (.*)", page, re.MULTILINE))
    listed |= {f"gradtx_adapters.{name}" for name in re.findall(r"`(\w+)`", page.partition("## Adapters")[2])}
    modules = gx, gx.schedules, gradtx.testing, gradtx_adapters
    public = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    from_adapters = {f"gradtx.{name}" for name in gradtx_adapters.__all__}
    assert public - listed - from_adapters == {"gradtx.schedules"}


def test_every_transform_has_an_example_and_every_optimizer_its_formula_and_paper():
    transforms = {name: getattr(gx, name).__doc__ for name in gx.__all__ if name in NAMED and name != "fuse"}
    assert [name for name, text in transforms.items() if ">>>" not in text] == []
    for name in choices():
        assert re.search(r"`[^`]* -?= [^`]*`", transforms[name]), name
        assert re.search(r" (19|20)\d\d, ", transforms[name]), name


def choices():
    rows = re.findall(
        r"^\| `(\w+)` \| ([\d.]+) \| (\d+) \|", (ROOT / "docs/guides/choosing.md").read_text(), re.MULTILINE
    )
    return {name: (float(size), int(passes)) for name, size, passes in rows}


def test_table_of_optimizers_has_each_with_its_true_bytes_and_passes(monkeypatch):
    monkeypatch.setattr(building, "build", lambda *_: TorchBackend())  # The plan is the same, and builds nothing.
    found = {}
    for name, function in NAMED.items():
        if "state_dtype" in inspect.signature(function).parameters and name not in ("kahan", "with_state_dtype"):
            opt = gx.Optimizer([param := torch.ones(512, 512, requires_grad=True)], function(1e-3))
            size = sum(entry.nbytes for entry in opt.state[param].values()) / param.numel()
            found[name] = round(size), len(set(re.findall(r"Pass \d+", opt.explain())))
    assert choices() == found


@pytest.mark.slow
def test_site_builds_strictly_and_shows_docstrings(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path], cwd=ROOT, check=True)
    reference = (tmp_path / "reference/api.html").read_text()
    assert "arXiv:2306.06101" in reference
    assert '"*.bias|*norm*"' in reference
    assert "set_state_dict" in (tmp_path / "recipes/muon-fsdp2.html").read_text()


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    links = {page: {page.parent / link for link in re.findall(r"\]\(([^)#]+)", page.read_text())} for page in PAGES}
    assert [link for found in links.values() for link in found if not link.exists()] == []
    assert set(PAGES[1:]) <= links[PAGES[0]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", [each if each.stem[0] in "13" else exhaustive(each) for each in NOTEBOOKS], ids=lambda path: path.stem
)
def test_notebook_runs_and_draws(path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Other tests run beside it.
    notebook = nbformat.read(path, as_version=4)
    for cell, (whole, short) in itertools.product(notebook.cells, SHORTER_RUNS.items()):
        cell.source = cell.source.replace(whole, short)
    notebook = nbclient.execute(notebook, timeout=900)
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ()))
