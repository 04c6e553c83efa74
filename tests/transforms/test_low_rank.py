"""Chains in a subspace, and the optimizers that take tensors or random numbers."""

import math
import warnings
from unittest import mock

import pytest
import torch

import gradtx as gx
from gradtx.testing import check_transform
from tests.support.catalogue import Peer, pytorch_optimizer
from tests.support.runs import Run, assert_close, assert_same_bits, exhaustive, random_tree, saved_and_loaded

MATRICES = {"tall": (12, 6), "wide": (5, 9), "square": (7, 7), "twin": (12, 6)}
OTHERS = {"bias": (4,), "thin": (8, 2), "conv": (4, 3, 3), "gain": ()}
SHAPES = MATRICES | OTHERS


def gradients(step, shapes=SHAPES):
    drift, noise = random_tree(99, shapes=shapes), random_tree(step + 1, shapes=shapes)
    return {name: (drift[name] + noise[name]) * 2.0 ** (step % 3 - 1) for name in shapes}


def by_hand(inner, rank, every, steps):
    """`inner` as a pure function of the projections."""
    params, bases, state = random_tree(0, shapes=SHAPES), {}, None

    def projected(tree):
        tall = {name: tree[name] @ each for name, each in bases.items() if name != "wide"}
        return tree | tall | {"wide": bases["wide"].T @ tree["wide"]}

    for step in range(steps):
        grads = gradients(step)
        for name in MATRICES if step % every == 0 else ():
            left, _, right = torch.linalg.svd(grads[name], full_matrices=False)
            bases[name] = left[:, :rank] if name == "wide" else right[:rank].T
        state = state or inner.init(projected(params))
        updates, state = inner(state, projected(grads), projected(params))
        for name, basis in bases.items():
            updates[name] = basis @ updates[name] if name == "wide" else updates[name] @ basis.T
        params = gx.apply_updates(params, updates)
    return params, state


INNER = {
    "adamw": gx.adamw(gx.schedules.linear(0.1, 0.01, 5), weight_decay=0.3),
    "totals": gx.chain(gx.record("seen"), gx.skip_nonfinite(), gx.clip_by_global_norm(0.5), gx.sgd(0.1, 0.9)),
    "adafactor": gx.adafactor(0.05, beta1=0.5),
    "partition": gx.partition(
        {"tall|wide": gx.lamb(0.1), "square": gx.soap(0.1, precondition_frequency=2)}, default=gx.lion(0.01)
    ),
    "cautious": gx.cautious(gx.adamw(0.1)),
}


@pytest.mark.parametrize("name", INNER)
def test_any_chain_runs_on_the_projections(name, compile):
    run = Run(gx.low_rank(INNER[name], 2, every=3), random_tree(0, shapes=SHAPES), compile)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "gradtx runs eagerly")
        for step in range(5):
            run.step(gradients(step))
    expected, state = by_hand(INNER[name], 2, 3, 5)
    assert_close(run.params, expected, atol=2e-4)
    for metric, value in gx.metrics(state).items():
        assert run.metric(metric) == pytest.approx(value.item(), rel=1e-3)


@pytest.mark.parametrize("basis", ["svd", "random"])
@pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.int8])
def test_narrow_state_behind_gates_follows_the_wide_one_and_resumes(state_dtype, basis, compile):
    shapes = {"big": (600, 40), "bias": (4096,)}

    def made(params, dtype):
        tx = gx.chain(gx.skip_nonfinite(), gx.mask_zero_grads(), gx.low_rank(gx.adam(0.01), 8, 3, basis=basis))
        return Run(tx, params, compile, state_dtype=dtype)

    def step(run, at):
        grads = gradients(at, shapes)
        grads["big"][0], grads["bias"][0] = 0, math.nan if at == 3 else 0
        return run.step(grads if at != 1 else {"bias": grads["bias"]})

    start = random_tree(0, shapes=shapes)
    wide, narrow = made(start, None), made(start, state_dtype)
    for at in range(4):
        step(wide, at), step(narrow, at)
    resumed, widened = made(narrow.params, state_dtype), made(narrow.params, None)
    resumed.opt.load_state_dict(saved_and_loaded(narrow.opt.state_dict()))
    widened.opt.load_state_dict(narrow.opt.state_dict(), convert_dtypes=True)
    for at in range(4, 7):
        step(wide, at), step(widened, at)
        assert_same_bits(step(resumed, at).snapshot(), step(narrow, at).snapshot())
    state = narrow.snapshot()["state"]["big"]
    assert (state["exp_avg"].dtype, state["exp_avg"].shape, "basis" in state) == (state_dtype, (600, 8), basis == "svd")
    expected = wide.params["big"].cpu() - start["big"]
    for run in (narrow, widened):
        moved = run.params["big"].cpu() - start["big"]
        assert not moved[0].any()
        assert (moved - expected).norm() < 0.1 * expected.norm()
    assert not compile or narrow.opt.explain().startswith("Compiled") == wide.opt.explain().startswith("Compiled")


@pytest.mark.parametrize("make", [gx.galore, gx.apollo])
def test_a_step_inside_backward_is_the_same(make, planned):
    runs = [Run(make(0.1, 2, 2), random_tree(0, shapes=SHAPES), in_backward=each) for each in (False, True)]
    for run, step in ((run, step) for run in runs for step in range(3)):
        run.opt.zero_grad()
        sum((param * gradients(step)[name].to(param.device)).sum() for name, param in run.params.items()).backward()
        run.opt.step()
    assert_close(runs[0].params, runs[1].params)


@pytest.mark.parametrize(
    "inner", [gx.accumulate(2), gx.schedule_free_adamw(), gx.average_weights(), gx.galore()], ids=repr
)
def test_a_stage_that_makes_no_sense_in_a_subspace_is_refused(inner):
    with pytest.raises(ValueError, match="low_rank cannot hold"):
        gx.low_rank(inner, 2)


def follow_each_other(tx, make_peer, compile, shapes=SHAPES, before=lambda ours, step: {}, atol=1e-4):
    ours, theirs = Run(tx, random_tree(0, shapes=shapes), compile), Run(gx.chain(), random_tree(0, shapes=shapes))
    theirs.opt = make_peer(theirs.params)
    for step in range(20):
        inputs = before(ours, step)
        ours.step(gradients(step, shapes), **inputs)
        theirs.step(gradients(step, shapes), **{name: list(each.values()) for name, each in inputs.items()})
        assert_close(ours.params, theirs.params, atol=atol)
    return ours


def groups(params, **settings):
    projected = {"params": [params[name] for name in MATRICES], "rank": 2, "update_proj_gap": 6, "proj_type": "std"}
    return [projected | settings, {"params": [params[name] for name in OTHERS]}]


@pytest.mark.exhaustive
def test_galore_follows_its_authors(compile):
    def peer(params):
        return Peer("galore_torch").GaLoreAdamW(
            groups(params, scale=0.25), 0.05, weight_decay=0.1, no_deprecation_warning=True
        )

    follow_each_other(gx.galore(0.05, 2, 6, weight_decay=0.1), peer, compile)


@pytest.mark.exhaustive
@pytest.mark.parametrize("scale_type", ["channel", "tensor"])
@pytest.mark.parametrize("basis", ["svd", "random"])
def test_apollo_follows_its_authors_when_they_draw_its_numbers(basis, scale_type, compile):
    def peer(params):
        own = groups(params, scale=3.0, proj=basis, scale_type=scale_type)
        return Peer("apollo_torch").APOLLOAdamW(own, 0.01, weight_decay=0.1)

    def remember(ours, step):
        drawn[:] = [ours, iter(MATRICES)]
        return {}

    def draw(shape, **_):
        state = drawn[0].opt.state[drawn[0].params[next(drawn[1])]]
        return (
            gx.normal(state["basis_key"], torch.empty(shape))
            if shape[1] == 2
            else gx.normal(state["basis_key"], torch.empty(shape[::-1])).T
        )

    drawn, tx = [], gx.apollo(0.01, 2, 6, 3.0, weight_decay=0.1, scale_type=scale_type, basis=basis)
    with mock.patch("apollo_torch.random_projector.stable_randn", draw):
        follow_each_other(tx, peer, compile, before=remember)


@pytest.mark.parametrize("scale_type", ["channel", "tensor"])
def test_apollo_moves_on_after_a_gradient_of_zeros(scale_type, planned):
    run = Run(gx.apollo(0.1, 2, scale_type=scale_type), random_tree(0, shapes=MATRICES))
    run.step(gradients(0, MATRICES)).step({name: torch.zeros(shape) for name, shape in MATRICES.items()})
    before = run.snapshot()["params"]
    after = run.step(gradients(1, MATRICES)).snapshot()["params"]
    assert all((after[name] - before[name]).norm() > 0.05 for name in MATRICES)


@pytest.mark.exhaustive
@pytest.mark.parametrize("largest", [8192, 8])
def test_kron_follows_kron_torch_when_that_draws_its_numbers(largest, compile):
    shapes = MATRICES | {"bias": (4,), "column": (5, 1)}
    probing = gx.per_tensor(
        "scale_by_kron", lambda state, grad, param, *, random_key: (gx.normal(random_key, grad), state)
    )
    params, probes = random_tree(0, shapes=shapes), []
    state = probing.init(params)
    for _ in range(20):
        drawn, state = probing(state, params, params)
        probes += [drawn[name] for name in shapes]

    def peer(params):
        return Peer("kron_torch").Kron(
            params.values(), 0.01, preconditioner_update_probability=1.0, max_size_triangular=largest
        )

    with mock.patch("torch.randn_like", side_effect=probes), torch.compiler.set_stance("force_eager"):
        # It leaves its damping in the momentum, which is 0.03% of that.
        follow_each_other(gx.kron(0.01, max_size_triangular=largest), peer, compile, shapes, atol=2e-4)


@pytest.mark.exhaustive
def test_sophia_follows_pytorch_optimizer_and_is_fused(compile):
    def hessians(ours, step):
        drawn = random_tree(50 + step, shapes=SHAPES, scale=300.0)
        return {} if step % 3 else {"hessian": drawn}

    def peer(params):
        return pytorch_optimizer.SophiaH(
            params.values(), 0.01 / 0.04, (0.965, 0.9), 0.1 * 0.04, p=0.04, update_period=3, eps=1e-12
        )

    # Its rho clips the ratio, where the paper's multiplies the Hessian.
    run = follow_each_other(gx.sophia(0.01, (0.965, 0.9), eps=4e-14), peer, compile, before=hessians)
    assert not compile or run.opt.explain().endswith("Every stage is fused")


def test_qk_clip_shrinks_the_stepped_rows_of_each_head_over_the_threshold(compile):
    shapes = {"q": (8, 4), "k": (4, 4), "bias": (8,), "v": (8, 4)}
    start, grads, logits = (
        random_tree(0, shapes=shapes),
        gradients(0, shapes),
        torch.tensor([400.0, -5.0, math.inf, 100.0]),
    )
    run = Run(gx.chain(gx.sgd(0.1), gx.qk_clip()), start, compile)
    run.step(grads, max_logits={"q": logits, "bias": logits, "k": torch.tensor([math.nan, 1600.0])})
    expected = Run(gx.sgd(0.1), start, compile).step(grads).snapshot()["params"]
    expected["q"][:2] /= 2
    expected["bias"][:2] /= 2
    expected["k"][2:] /= 4
    assert_close(run.params, expected)
    assert_same_bits(run.params["q"][2:].detach(), expected["q"][2:])


def test_qk_clip_refuses_a_wrong_number_of_heads_before_anything_changes(compile):
    run = Run(gx.chain(gx.muon(), gx.qk_clip()), random_tree(0, shapes=MATRICES), compile)
    before = run.snapshot()
    with pytest.raises(ValueError, match="one number for each head of its 5 rows"):
        run.step(gradients(0, MATRICES), max_logits={"tall": torch.ones(2), "wide": torch.ones(2)})
    assert_same_bits(run.snapshot(), before)


def one_head_for_each_row(noise):
    return 200 * noise.flatten(1).sum(1) if noise.ndim == 2 else None


KIT = {
    "sophia": ({"sophia": {"lr": 0.01}}, {"hessian": torch.square}),
    "qk_clip": (["sgd", {"qk_clip": 50}], {"max_logits": one_head_for_each_row}),
    "kron": ({"kron": {"precondition_frequency": 2}}, None),
    "galore": ({"galore": {"rank": 1, "every": 2}}, None),
    "apollo": ({"apollo": {"rank": 1, "every": 2}}, None),
    "low_rank": ({"low_rank": {"inner": "lion", "rank": 1, "basis": "random"}}, None),
    "averages": ([{"scale": -0.1}, "average_weights", {"power_average_weights": {"name": "long"}}], None),
}


@pytest.mark.parametrize("name", map(exhaustive, KIT))
def test_it_comes_from_a_config_and_obeys_the_laws(name, planned):
    config, tensor_inputs = KIT[name]
    tx = gx.from_config(gx.to_config(gx.from_config(config)))
    waived = ["narrow_state"] * (name != "galore")
    check_transform(tx, tensor_inputs=tensor_inputs, waive=waived, max_examples=4)


def test_the_kit_finds_a_rule_that_changes_its_input():
    tx = gx.per_tensor("wrong", lambda state, grad, param, *, h: (grad * h.data.zero_(), state))
    with pytest.raises(AssertionError, match="inputs="):
        check_transform(tx, only=["no_mutation"], tensor_inputs={"h": torch.square})


def test_several_averages_are_kept_and_one_is_chosen(compile):
    tx = gx.chain(gx.scale(-1.0), gx.average_weights(0.5), gx.power_average_weights(2.0, name="long"))
    with warnings.catch_warnings(action="error"):
        run, weights = Run(tx, [0.0], compile), torch.arange(1.0, 6.0)
        for _ in weights:
            run.step([-1.0])
        shares = weights**3 - (weights - 1) ** 3
        for which, expected in (("long", (shares * weights).sum() / shares.sum()), ("average_weights", 4.0625)):
            assert_close(gx.eval_params(tx, state := run.opt.pure_state(), {"p": run.p}, which)["p"], [float(expected)])
            run.opt.eval(which)
            assert_close(run.p, [float(expected)])
            run.opt.train()
    assert gx.eval_params(tx, state, {"p": run.p})["p"].item() == 4.0625
    with pytest.raises(ValueError, match="No stage 'short'"):
        run.opt.eval("short")


@pytest.mark.parametrize(("decay", "expected"), [("linear", 1.75), ("sqrt", 1.5), ("cosine", 1.5 + 0.5**1.5)])
def test_a_stable_rate_decays_in_each_shape(decay, expected):
    schedule = gx.schedules.warmup_stable_decay(2.0, 0, 3, 4, 1.0, decay)
    assert [schedule(count).item() for count in (0, 3, 4, 7, 9)] == pytest.approx([2, 2, expected, 1, 1])


def test_a_warm_up_may_have_no_steps():
    assert [gx.schedules.warmup(2.0, 0)(count).item() for count in (0, 5)] == [2, 2]
    assert [gx.schedules.inverse_sqrt(2.0, 0)(count).item() for count in (0, 3)] == [2, 1]
