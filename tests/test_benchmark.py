from benchmarks.candidates import BASELINE, CANDIDATES
from benchmarks.cases import CASES, Case
from benchmarks.measuring import measure


def test_gpt2_has_its_real_shapes():
    shapes = CASES["gpt2"].shapes
    assert (len(shapes), sum(shape[0] * (*shape, 1)[1] for shape in shapes)) == (148, 124_439_808)


def test_candidates_run_and_are_compared_with_the_baseline():
    # The two that run torch.compile would take minutes.
    names = [name for name in CANDIDATES if not name.startswith(("torch.compile", "HeavyBall"))]
    results = measure(Case("small", [(4, 3), (5,)], names, 2), names, 2)
    assert [each.name for each in results] == names
    assert {each.name for each in results if each.quartiles == [1, 1, 1]} == {BASELINE}
