"""The programs in `examples/` run, and print what their pages show. Those that download a model take a few steps."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import pages

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    def run(name, *arguments, ranks=None):
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks else []
        command = [sys.executable, *torchrun, ROOT / "examples" / f"{name}.py", *arguments]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    return run


def shown(name):
    (text,) = (text for page in ROOT.glob("docs/recipes/*.md") if f'"examples/{name}.py"' in (text := page.read_text()))
    return re.search(r'```text title="Output"\n(.*?)```', text, re.DOTALL)[1]


@pytest.mark.parametrize("name", ["find_spike", "laprop", "qk_clip", "sweep"])
def test_example_prints_what_its_page_shows(run, name):
    assert pages.shows(shown(name), printed := run(name)), printed


@pytest.mark.parametrize(("name", "options"), [("lora", []), ("least_memory", ["--full"])])
def test_fine_tuning_lowers_the_loss(run, name, options):
    printed = run(name, "--steps", "3", *options)
    before, after = map(float, re.search(r"Validation loss: (\S+) before, (\S+) after", printed).groups())
    assert after < before
    assert pages.shows("... " + re.sub(r"\S+ after", "... after", shown(name)), printed), printed


def test_muon_resumes_on_other_ranks_as_if_unbroken(run):
    def last_loss(printed):
        return float(printed.split()[-1])

    first = run("muon_fsdp2", "--steps", "10", ranks=2)
    resumed = run("muon_fsdp2", "--steps", "20", ranks=1)
    unbroken = run("muon_fsdp2", "--steps", "20", "--checkpoint", "other", ranks=1)
    assert last_loss(resumed) == pytest.approx(last_loss(unbroken), abs=3e-3)
    assert last_loss(resumed) < last_loss(first)
    assert pages.shows(shown("muon_fsdp2").split("step 50")[0] + "...", first), first
