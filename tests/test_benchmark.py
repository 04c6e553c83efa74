import math
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import catalogue
from benchmarks.candidates import BASELINE, CANDIDATES, FULL_STACK, HOSTS, SLOW_PEERS
from benchmarks.cases import CASES, Case
from benchmarks.measuring import measure
from tests.support.runs import exhaustive

SMALL = Case("small", [(4, 3), (5,)], [], 2)


@pytest.mark.parametrize(
    ("case", "tensors", "elements"),
    [("gpt2", 148, 124_439_808), ("resnet50", 161, 25_557_032), ("lora8", 448, 19_988_480)],
)
def test_models_have_their_real_shapes(case, tensors, elements):
    shapes = CASES[case].shapes
    assert (len(shapes), sum(map(math.prod, shapes))) == (tensors, elements)


@pytest.mark.parametrize("case", ["gpt2", "pure", "muon", "soap", "sparse", exhaustive("int8")])
def test_candidates_run_and_are_compared_with_the_baseline(case):
    names = [name for name in CASES[case].candidates if name not in SLOW_PEERS]
    results, _ = measure(SMALL._replace(shapes=[(4, 3)]) if case != "gpt2" else SMALL, names, 2)
    assert [each.name for each in results] == names
    assert {each.name for each in results if each.quartiles == [1, 1, 1]} == {names[0]}


def test_catalogue_gives_a_row_of_ratios():
    _, name, _, to_peer, words, to_streaming, *_ = catalogue.row("rmsprop", SMALL.shapes, 2).split("|")
    assert (name, words) == (" `rmsprop` ", " 5 ")
    assert min(float(to_peer), float(to_streaming)) > 0


def test_missing_or_failing_candidate_costs_only_its_own_figures(monkeypatch):
    monkeypatch.setitem(CANDIDATES, "missing", lambda *_: __import__("no_such_peer"))
    monkeypatch.setitem(CANDIDATES, "failing", lambda *_: 1 / 0)
    results, left_out = measure(SMALL, [BASELINE, "missing", "failing", FULL_STACK], 2)
    assert [each.name for each in results] == [BASELINE, FULL_STACK]
    assert "no_such_peer" in left_out["missing"]
    assert "FAILED with ZeroDivisionError" in left_out["failing"]


@pytest.mark.slow
def test_command_prints_a_table_for_each_case():
    command = [sys.executable, "-m", "benchmarks", "--cases", "tiny", "fsdp2", "--rounds", "2"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True, timeout=300)
    assert all(f"| {name} |" in output for name in (BASELINE, FULL_STACK, *HOSTS))
