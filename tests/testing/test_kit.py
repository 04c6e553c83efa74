"""Every shipped transform obeys the laws, and every law catches a planted fault."""

import inspect
import re
import subprocess
import sys

import pytest
import torch

import gradtx as gx
from gradtx.testing import LAWS, Example, LawViolation, check_matches_optimizer, check_transform, param_trees
from tests.support.catalogue import CATALOGUE, build


@gx.register
def renamed(stage):
    return stage.replace(name="momentum")


@gx.register
def vector_or_not(name, param):
    return "vector" * (param.ndim == 1)


SHIPPED = [
    gx.accumulate(2),
    gx.adafactor(beta1=0.9, weight_decay=0.1),
    gx.adamw(gx.schedules.warmup_stable_decay(0.1, 1, 1, 2), amsgrad=True),
    gx.adaptive_grad_clip(0.1),
    gx.add_decayed_weights(cautious=True),
    gx.average_weights(),
    gx.cautious(gx.scale_by_adam()),
    gx.clip(0.5),
    gx.clip_by_block_rms(),
    gx.clip_by_global_norm(1.0),
    gx.clip_by_norm_history(1.2),
    gx.chain(gx.scale_by_adam(offer_rms=True), gx.clip_by_update_rms()),
    gx.ema(0.9),
    gx.freeze(),
    gx.kahan(),
    gx.lion(record_cosine=True),
    gx.map_stages(gx.trace(), renamed),
    gx.mask_zero_grads(),
    gx.muon(),
    gx.normuon(view="flatten", ns_coefficients="polar_express"),
    gx.orthogonalize(),
    gx.in_eigenbasis(gx.trace(), precondition_frequency=1),
    gx.shampoo(precondition_frequency=2, block_size=3),
    gx.soap(precondition_frequency=1),
    gx.partition({"vector": gx.sgd(0.1)}, by=vector_or_not, default=gx.adamw()),
    gx.record("grad", ("norm", "l1", "rms", "avg", "min", "max")),
    gx.record_params(),
    gx.record_state(gx.scale_by_lion(), ["exp_avg"]),
    gx.scale_by_factored_rms(),
    gx.scale_by_lr(0.1),
    gx.scale_by_param_rms(),
    gx.scale_by_relative_step(warmup_init=True),
    gx.scale_by_rms(),
    gx.schedule_free(0.1),
    gx.schedule_free_adamw(warmup_steps=2),
    gx.sgd(0.1, 0.9),
    gx.skip_nonfinite(),
    gx.skip_on_spike(4, holdout=1),
    gx.stable_adamw(0.1),
    gx.stochastic_round(),
    gx.watch(gx.clip(0.5), gx.trace(), ["momentum_buffer"]),
    gx.with_state_dtype(gx.trace(), torch.bfloat16),
    gx.add_noise(),
    gx.fuse(gx.trace()),
    gx.scale(-0.1),
    gx.power_average_weights(),
    *(build(name) for name in CATALOGUE if name not in ("adamw", "stable_adamw", "schedule_free_adamw")),
]
# The rows of the catalogue have these inside them.
PARTS = [
    *(
        gx.scale_by_adadelta(),
        gx.scale_by_adagrad(),
        gx.scale_by_adam_atan2(),
        gx.scale_by_adamax(),
        gx.scale_by_adan(),
    ),
    *(gx.scale_by_ademamix(), gx.scale_by_adopt(), gx.scale_by_asgd(), gx.scale_by_belief(), gx.scale_by_confidence()),
    *(gx.scale_by_nadam(), gx.scale_by_prodigy(), gx.scale_by_radam(), gx.scale_by_rectified_rms()),
    *(gx.scale_by_rmsprop(), gx.scale_by_rprop(), gx.scale_by_yogi()),
]
BUILDING = ["compiled", "fused"]


@pytest.mark.parametrize("tx", SHIPPED, ids=lambda tx: repr(tx).split("(")[0])
def test_shipped_transform_obeys_the_laws_that_build_nothing(tx):
    check_transform(tx, waive=[*BUILDING, "narrow_state"], max_examples=3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("tx", SHIPPED, ids=lambda tx: repr(tx).split("(")[0])
def test_shipped_transform_obeys_the_laws_that_plan_a_step(tx, planned):
    """The next test builds the kernels, and `test_narrow_state.py` has the long runs."""
    check_transform(tx, only=BUILDING, max_examples=3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("law", BUILDING)
def test_shipped_transforms_obey_a_law_that_builds_kernels(law):
    """Each on a branch of its own, so that few compilers have to start. The catalogue's tests compile the others."""
    shipped = [tx for tx in SHIPPED if repr(tx).split("(")[0] not in CATALOGUE]
    for start in range(0, len(shipped), 8):
        branches = {f"p{at}": tx for at, tx in enumerate(shipped[start : start + 8])}
        params, *grads = ({name: torch.randn(3, 4) for name in branches} for _ in range(5))
        check_transform(gx.partition(branches), only=law, example=Example(params, grads))


def test_every_public_transform_is_among_them():
    functions = {name: getattr(gx, name) for name in gx.__all__ if inspect.isfunction(getattr(gx, name))}
    factories = {name for name, each in functions.items() if each.__annotations__.get("return") is gx.Transform}
    assert factories - set(re.findall(r"(\w+)\(", repr(SHIPPED + PARTS))) == {
        "per_tensor",
        "stage",
        "muon_with_adamw",
        "from_config",
        *("apollo", "galore", "kron", "low_rank", "qk_clip", "sophia"),  # `test_low_rank.py` gives them to the kit.
    }


def faulty(update, init=lambda param: {"m": torch.zeros_like(param)}):
    return gx.per_tensor("faulty", update, init)


def counting():
    calls = [0]

    def update(state, grad, param):
        calls[0] += 1
        return grad * calls[0], state

    return faulty(update)


FAULTS = [
    ("no_mutation", lambda: faulty(lambda state, grad, param: (grad.mul_(2), state))),
    ("no_mutation", lambda: faulty(lambda state, grad, param: (param.data.add_(1) * grad, state))),
    ("deterministic", lambda: faulty(lambda state, grad, param: (grad + torch.randn_like(grad), state))),
    ("structure", lambda: faulty(lambda state, grad, param: (grad.squeeze(), state))),
    (
        "state_layout",
        lambda: faulty(lambda state, grad, param: (grad, {"m": state["m"] + grad}), lambda p: {"m": p.new_zeros(())}),
    ),
    ("finite", lambda: faulty(lambda state, grad, param: (grad / grad.norm(), state))),
    ("no_host_reads", lambda: faulty(lambda state, grad, param: (grad if grad.sum() > 0 else -grad, state))),
    ("gates", lambda: faulty(lambda state, grad, param: (grad, {"m": state["m"] + 1}), lambda p: {"m": p.flatten()})),
    ("gates", counting),
    ("resume", counting),
    ("narrow_state", lambda: gx.map_stages(gx.scale_by_rmsprop(centered=True), lambda s: s.replace(min_state_bits={}))),
    ("compiled", counting),
    ("fused", counting),
]


@pytest.mark.parametrize(("law", "build"), FAULTS)
def test_law_catches_a_planted_fault_with_an_example_that_can_be_pasted(law, build):
    with pytest.raises(LawViolation, match=f"breaks the law '{law}'") as caught:
        check_transform(build(), only=[law], max_examples=40)
    snippet = str(caught.value).split("To reproduce it:")[1]
    with pytest.raises(LawViolation, match=law):
        exec(snippet, {"torch": torch, "Example": Example, "check_transform": check_transform, "tx": build()})


def test_compiled_law_fails_if_nothing_was_compiled():
    params = torch.ones([1] * 9)
    with pytest.warns(RuntimeWarning, match="eagerly"), pytest.raises(LawViolation, match="nothing was compiled"):
        check_transform(gx.sgd(0.1), only=["compiled"], example=Example(params, [params]))


def test_every_law_has_a_planted_fault():
    assert {law for law, _ in FAULTS} == set(LAWS)


def test_example_is_shrunk_and_a_law_can_be_waived():
    tx = faulty(lambda state, grad, param: (grad / grad.norm(), state))
    with pytest.raises(LawViolation) as caught:
        check_transform(tx)
    assert caught.value.law == "finite"
    assert [param.numel() for param in caught.value.example.params.values()] in ([1], [2])
    assert len(caught.value.example.grads) == 1
    check_transform(tx, waive=["finite", "compiled", "narrow_state"], max_examples=5)


def test_a_misspelt_law_or_an_empty_choice_is_refused():
    for options, message in (({"waive": ["finit"]}, "no law 'finit'"), ({"only": []}, "no law to check")):
        with pytest.raises(ValueError, match=message):
            check_transform(gx.adamw(), **options)


def test_patterns_need_parameters_of_those_names():
    tx = gx.partition({"*.bias": gx.sgd(0.1)}, default=gx.lion())
    with pytest.raises(ValueError, match="param_trees"):
        check_transform(tx)
    check_transform(tx, params=param_trees(names=["a.weight", "a.bias"]), max_examples=4)


def test_comparison_passes_an_equal_optimizer_and_catches_another():
    check_matches_optimizer(gx.adamw(0.1), lambda params: torch.optim.AdamW(params, 0.1))
    with pytest.raises(LawViolation, match="differs from the optimizer"):
        check_matches_optimizer(gx.adamw(0.1), lambda params: torch.optim.AdamW(params, 0.1, betas=(0.9, 0.9)))


SEARCH = """
import torch, gradtx as gx
from gradtx.testing import check_transform

def drawn():
    seen = []
    tx = gx.per_tensor("note", lambda state, grad, param: (seen.append(grad.tolist()) or grad, state))
    check_transform(tx, only="structure", max_examples=40)
    return seen

before = drawn()
import numbers_to_draw
assert drawn() == before
"""


@pytest.mark.slow
def test_search_draws_the_same_examples_whatever_has_been_imported(tmp_path):
    """hypothesis takes numbers from the source of local modules."""
    (tmp_path / "numbers_to_draw.py").write_text(f"NUMBERS = {list(range(101, 250, 7))}")
    (tmp_path / "search.py").write_text(SEARCH)
    subprocess.run([sys.executable, "search.py"], cwd=tmp_path, check=True)
