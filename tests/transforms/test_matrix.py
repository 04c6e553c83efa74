"""Muon's variants, SOAP and Shampoo, against independent implementations and their formulas in float64."""

import math
import pickle
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import gradtx as gx
import gradtx_adapters
from benchmarks.shapes import gpt2_hidden
from gradtx.transforms.matrix import factors
from tests.support.catalogue import pytorch_optimizer, transformers
from tests.support.runs import (
    Run,
    assert_close,
    assert_same_bits,
    exhaustive,
    random_tree,
    saved_and_loaded,
    side_by_side,
    transformed,
)

BFLOAT16 = {"rtol": 0, "atol": 0.04}
SQUARES = {"first": (6, 6), "second": (6, 6), "cube": (4, 4, 4), "bias": (5,)}


def by_torch(matrix):
    """What torch's Muon makes of one matrix."""
    param = torch.zeros(matrix.shape, requires_grad=True)
    param.grad = matrix.clone()
    torch.optim.Muon([param], lr=1.0, weight_decay=0.0, momentum=0.0).step()
    return -param.detach()


class TestViews:
    def test_each_convolution_is_one_matrix(self, compile):
        grads = random_tree(0, shapes={"a": (8, 3, 3, 3), "b": (8, 3, 3, 3), "tall": (24, 2, 3)})
        grads["b"] *= 1000
        expected = {name: by_torch(grad.flatten(1)).view_as(grad) for name, grad in grads.items()}
        assert_close(transformed(gx.orthogonalize(view="flatten"), grads, compile).params, expected, **BFLOAT16)

    def test_each_expert_has_its_own_norm(self, compile):
        grad = torch.randn(3, 16, 6) * torch.tensor([1e-3, 1, 1e3]).view(3, 1, 1)
        run = transformed(gx.orthogonalize(view="batch"), {"p": grad, "q": -grad}, compile)
        assert_close(run.p, torch.stack(list(map(by_torch, grad))), **BFLOAT16)

    @pytest.mark.parametrize(("split", "sizes"), [(3, [12, 12, 12]), ([28, 4, 4], [28, 4, 4])])
    def test_each_block_of_rows_has_its_own_norm_and_shape_factor(self, split, sizes, compile):
        grad = torch.randn(36, 8) * torch.logspace(-1, 1, 3).repeat_interleave(torch.tensor(sizes))[:, None]
        run = transformed(gx.orthogonalize(split=split), {"p": grad, "q": -grad}, compile)
        assert_close(run.p, torch.cat(list(map(by_torch, grad.split(sizes)))), **BFLOAT16)

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({}, "view="),
            ({"view": "batch", "split": 2}, "5 rows"),
            ({"view": "flatten", "split": [1, 2]}, "4 rows"),
            ({"view": "stack"}, "view must be"),
            ({"split": 0}, "split must be"),
            ({"split": []}, "split must be"),
            ({"split": [2, 0.5]}, "size in split"),
            ({"ns_coefficients": "polar"}, "ns_coefficients must"),
            ({"ns_coefficients": [(1, 2, 3), (1, 2)]}, "ns_coefficients must"),
            ({"ns_coefficients": "polar_express", "ns_steps": 6}, "for 5 steps"),
        ],
    )
    def test_bad_option_is_named(self, options, message):
        with pytest.raises(ValueError, match=message):
            gx.muon(**options).init({"w": torch.ones(4, 5, 6)})


def singular_values_after(tx, values, columns):
    left, right = (torch.linalg.qr(torch.randn(size, len(values)))[0] for size in (len(values), columns))
    result = transformed(tx, left * values @ right.T, False).p
    return (left.T @ result @ right).diagonal()


class TestIteration:
    @pytest.mark.parametrize("gram", [False, True])
    def test_polar_express_brings_small_singular_values_near_one(self, gram):
        values = torch.logspace(0, -2.3, 32)
        polar, plain = (
            singular_values_after(gx.orthogonalize(each, gram=gram), values, 128)
            for each in ("polar_express", (3.4445, -4.7750, 2.0315))
        )
        assert 0.82 < polar.min() < polar.max() < 1.17
        assert plain.min() < 0.75

    @pytest.mark.parametrize("steps", [1, 2, 3, 7])
    def test_gram_form_applies_each_steps_polynomial(self, steps):
        triples = [(1.5 + step / 20, -0.6, 0.05) for step in range(steps)]
        values = torch.linspace(1, 0.2, 8)
        expected = values / values.norm()
        for a, b, c in triples:
            expected = a * expected + b * expected**3 + c * expected**5
        assert_close(singular_values_after(gx.orthogonalize(triples, gram=True), values, 32), expected, atol=5e-3)

    def test_gram_form_takes_three_quarters_of_the_operations_on_gpt2(self):
        params = [torch.empty(shape, device="meta") for shape in gpt2_hidden()[:4]]

        def operations(tx):
            with FlopCounterMode(display=False) as counter:
                tx(tx.init(params), params, params)
            return counter.get_total_flops()

        assert operations(gx.muon(gram=True)) <= 0.75 * operations(gx.muon())

    @pytest.mark.parametrize("scale", [2.0**100, 2.0**-90])
    def test_result_does_not_depend_on_the_scale(self, scale, compile):
        grad, tx = torch.randn(4, 9), gx.orthogonalize(eps=1e-36)
        assert_same_bits(transformed(tx, grad * scale, compile).p, transformed(tx, grad, compile).p)


@pytest.mark.exhaustive
def test_normuon_matches_pytorch_optimizer(compile):
    def peer(params):
        group = {"params": params, "use_muon": True}
        return pytorch_optimizer.NorMuon([group], 0.02, 0.9, 0.8, 0.1, foreach=False)

    tx = gx.normuon(0.02, 0.1, 0.9, beta2=0.8, view="flatten")
    run, *_ = side_by_side(tx, peer, compile, shapes={"tall": (20, 6), "conv": (4, 3, 5)}, atol=2e-3)
    assert "normalize_rows runs" not in run.opt.explain()


def test_normuon_follows_its_formula(compile):
    run, expected, average = Run(gx.normuon(1.0, 0.0, 0.0, beta2=0.6, row_eps=0.05), torch.zeros(9, 3), compile), 0, 0
    for grad in torch.randn(3, 9, 3):
        direction = transformed(gx.orthogonalize(), grad, False).p.double()
        average = 0.6 * average + 0.4 * direction.square().mean(1, keepdim=True)
        evened = direction / (average.sqrt() + 0.05)
        expected -= evened * direction.norm() / evened.norm()
        assert_close(run.step(grad).p, expected)


def test_normuon_keeps_the_norm_of_each_block_and_evens_out_its_rows(compile):
    grad = torch.randn(2, 20, 4) * torch.logspace(-1, 1, 20)[:, None]
    muon, normuon = (
        transformed(each(1.0, view="batch", split=[12, 8]), grad, compile).p.split([12, 8], 1)
        for each in (gx.muon, gx.normuon)
    )
    for before, after in zip(muon, normuon, strict=True):
        assert_close(
            after.norm(dim=2), before.norm(dim=(1, 2))[:, None].expand(-1, len(after[0])) / len(after[0]) ** 0.5
        )


@pytest.mark.parametrize("after_lr", [False, True])
def test_cautious_decay_spares_elements_that_the_update_moves_outward(after_lr, compile):
    parts = [gx.add_decayed_weights(0.5, cautious=True, after_lr=after_lr), gx.scale_by_lr(1.0)]
    run = Run(gx.chain(*parts[:: -1 if after_lr else 1]), [2.0, 2.0, -2.0, 2.0, 1e-30], compile)
    assert_close(run.step([1.0, -1.0, -1.0, 0.0, -1e-30]).p, [0, 3, 0, 1, 2e-30], atol=0)


class TestSoap:
    @pytest.mark.parametrize("options", [{}, {"shampoo_beta": 0.8, "betas": (0.7, 0.9), "eps": 0.1}])
    @pytest.mark.exhaustive
    def test_matches_pytorch_optimizer(self, options, compile):
        options = options | {"precondition_frequency": 3, "weight_decay": 0.0}
        tx = gx.soap(0.01, **options)
        side_by_side(tx, lambda p: pytorch_optimizer.SOAP(p, 0.01, **options), compile, 1, SQUARES, 12, False, 2e-4)

    def test_first_gradient_moves_nothing_and_decay_follows_the_update(self, compile):
        run = Run(gx.soap(0.5, weight_decay=0.2), {"p": [2.0], "w": torch.ones(2, 2)}, compile).train([0])
        assert (run.p.item(), run.params["w"].sum().item()) == (2, 4)
        assert_close(run.step([1.0]).p, [1.5 * 0.9])

    def test_long_axis_and_vector_have_no_factor(self):
        state = gx.soap(max_precond_dim=4).init({"w": torch.ones(9, 3), "b": torch.ones(3)})["eigenbasis"]["params"]
        assert (sorted(state["w"]), list(state["b"])) == (["basis_1", "factor_1", "has_factors"], ["has_factors"])

    def test_momentum_in_the_eigenbasis_is_plain_momentum(self, compile):
        """A linear rule cannot tell the basis, if its buffer follows every change."""
        start = random_tree(0, shapes={"a": (5, 3), "b": (5, 3), "c": (2, 3, 4)})
        rotated = Run(gx.in_eigenbasis(gx.trace(), precondition_frequency=2), start, compile).train(range(9))
        assert_close(rotated.params, Run(gx.trace(), start, False).train(range(1, 9)).params, atol=1e-4)

    def test_element_wise_part_fuses(self):
        run = Run(gx.soap(), torch.ones(4, 4)).train([0])
        assert "Fallback: scale_by_adam" not in run.opt.explain()
        assert "writes param, exp_avg, exp_avg_sq" in run.opt.explain()

    def test_mask_holds_the_weights_and_leaves_the_rotated_update_alone(self, compile):
        masked, plain = (
            Run(gx.chain(*gate, gx.soap(0.1)), torch.ones(4, 4), compile) for gate in ([gx.mask_zero_grads()], [])
        )
        for grad in torch.randn(4, 4, 4) * (1 - torch.eye(4)):
            masked.step(grad)
            plain.step(grad)
        assert_close(masked.p, torch.where(torch.eye(4).bool(), 1.0, plain.p))

    def test_factor_in_stripes_gives_the_same_steps(self, monkeypatch):
        whole = Run(gx.soap(0.1, precondition_frequency=2), random_tree(0, shapes=SQUARES)).train(range(6))
        monkeypatch.setattr(factors, "_LEAST_STRIPE", 2)
        striped = Run(gx.soap(0.1, precondition_frequency=2), random_tree(0, shapes=SQUARES)).train(range(6))
        assert striped.opt.state[striped.params["first"]]["factor_0"][-1, 0] == 0
        assert_close(striped.params, whole.params, atol=1e-3)

    def test_inner_chain_may_have_a_guard_and_a_partition(self, compile):
        inner = gx.chain(gx.clip_by_global_norm(1e6), gx.partition({"a": gx.trace()}, default=gx.trace(0.5)))
        start = random_tree(0, shapes={"a": (3, 3), "b": (3, 3)})
        rotated = Run(gx.in_eigenbasis(inner, precondition_frequency=2), start, compile).train(range(7))
        assert_close(rotated.params, Run(inner, start, False).train(range(1, 7)).params, atol=1e-4)

    def test_one_eigenbasis_inside_another_is_refused(self):
        with pytest.raises(ValueError, match="changes the basis itself"):
            gx.in_eigenbasis(gx.soap())


class TestShampoo:
    @pytest.mark.exhaustive
    def test_matches_pytorch_optimizer(self, compile):
        def peer(params):
            options = {"start_preconditioning_step": 1, "preconditioning_compute_steps": 1, "block_size": 4}
            options |= {"shape_interpretation": False, "moving_average_for_momentum": True, "nesterov": False}
            return pytorch_optimizer.ScalableShampoo(
                params, 0.01, (0.9, 0.9), matrix_eps=1e-12, use_svd=True, **options
            )

        tx = gx.shampoo(0.01, 0.9, 0.9, 1e-12, precondition_frequency=1, block_size=4, graft=gx.chain())
        side_by_side(tx, peer, compile, shapes={"blocks": (8, 12), "cube": (3, 3, 3)}, gaps=False, atol=1e-4)

    def test_ragged_blocks_and_stale_roots_follow_the_formula(self, compile):
        tx = gx.shampoo(1.0, 0.0, 0.5, 1e-3, precondition_frequency=2, block_size=4, graft=gx.sgd(3.0))
        run, expected = Run(tx, {"p": torch.zeros(7, 3), "b": [0.0]}, compile), np.zeros((7, 3))
        blocks = [{"rows": rows, "left": 0, "right": 0} for rows in (slice(0, 4), slice(4, 7))]

        def root(factor):
            values, vectors = np.linalg.eigh(factor)
            return vectors * (values + 1e-3 * values.max()) ** -0.25 @ vectors.T

        for step, grad in enumerate(torch.randn(5, 7, 3)):
            for block in blocks:
                part = grad.double().numpy()[block["rows"]]
                block["left"], block["right"] = (
                    (block["left"] + part @ part.T) / 2,
                    (block["right"] + part.T @ part) / 2,
                )
                block["roots"] = block["roots"] if step % 2 else (root(block["left"]), root(block["right"]))
                block["update"] = block["roots"][0] @ part @ block["roots"][1]
            update = np.concatenate([block["update"] for block in blocks])
            expected -= 3 * grad.norm().item() * update / np.linalg.norm(update)
            assert_close(run.step({"p": grad, "b": [1.0]}).p, expected, atol=1e-3)
        assert run.params["b"].item() == -15

    def test_failed_decomposition_keeps_the_old_root_and_is_counted(self, compile):
        run = Run(gx.shampoo(precondition_frequency=1), {"p": torch.ones(3, 3), "q": torch.ones(3, 3)}, compile).train(
            [0]
        )
        state = run.opt.state[run.params["p"]]
        old = state["root_0"].clone()
        assert run.metric("failed_decompositions") == 0
        state["factor_0"].fill_(math.inf)
        assert run.train([1]).metric("failed_decompositions") == 1
        with mock.patch.object(torch.linalg, "eigh", side_effect=torch.linalg.LinAlgError):
            assert run.train([2]).metric("failed_decompositions") == 5
        assert_same_bits(state["root_0"], old)
        assert run.p.isfinite().all()


@pytest.mark.parametrize("seed", range(4))
def test_embedding_with_mostly_unseen_rows_gets_its_bases_and_roots(seed):
    grads = {str(index): each for index, each in enumerate(random_tree(seed, shapes={"all": (8, 256, 48)})["all"])}
    grads = {name: 1e-3 * grad * (torch.rand(256, 1) < 0.17) for name, grad in grads.items()}
    soap, shampoo = (transformed(tx, grads, False) for tx in (gx.soap(), gx.shampoo()))
    assert shampoo.metric("failed_decompositions") == 0
    for state in soap.opt.state.values():
        rotated = state["basis_0"].T @ state["factor_0"] @ state["basis_0"]
        assert_close(rotated, rotated.diag().diag(), atol=1e-4 * rotated.max().item())


MATRIX_RULES = {
    "muon": lambda **options: gx.muon(0.02, view="flatten", ns_coefficients="polar_express", gram=True, **options),
    "normuon": lambda **options: gx.normuon(0.02, view="flatten", split=2, **options),
    "soap": lambda **options: gx.soap(0.02, precondition_frequency=2, **options),
    "shampoo": lambda **options: gx.shampoo(0.02, precondition_frequency=2, block_size=3, **options),
}


@pytest.mark.parametrize("dtype", [torch.float32, exhaustive(torch.bfloat16)])
@pytest.mark.parametrize("name", MATRIX_RULES)
def test_rule_resumes_exactly_under_the_gates_and_matches_eager(name, dtype):
    gates = gx.accumulate(2), gx.skip_on_spike(4, sigma=50.0), gx.mask_zero_grads()
    tx = gx.chain(*gates, MATRIX_RULES[name](state_dtype=dtype))
    start = random_tree(0, dtype, {"a": (4, 4), "b": (4, 4), "c": (4, 2, 2)})

    def train(run, steps):
        for step in steps:
            grads = random_tree(step + 1, shapes={key: each.shape for key, each in start.items()})
            grads["a"][0, 0], grads["b"] = 0, None if step in (8, 9) else grads["b"]
            run.step(grads, loss=math.nan if step == 6 else 1 + step % 3)
        return run

    unbroken, first = train(Run(tx, start), range(16)), train(Run(tx, start), range(7))
    second = Run(pickle.loads(pickle.dumps(tx)), first.params)
    second.opt.load_state_dict(saved_and_loaded(first.opt.state_dict()))
    assert_same_bits(train(second, range(7, 16)).snapshot(), unbroken.snapshot())
    assert_close(
        unbroken.params, train(Run(tx, start, False), range(16)).params, rtol=2 * torch.finfo(dtype).eps, atol=5e-3
    )
    assert unbroken.params["a"][0, 0] == start["a"][0, 0]


@pytest.mark.parametrize("name", MATRIX_RULES)
def test_stored_checkpoint_and_transform_go_on_as_they_did(name):
    stored = torch.load(Path(__file__).parents[1] / "checkpoints" / f"format1_matrix_{name}.pt", weights_only=True)
    run = Run(pickle.loads(stored["transform"].numpy().tobytes()), stored["params"], compile=False)
    run.opt.load_state_dict(stored["optimizer"])
    assert_same_bits(run.opt.state_dict()["state"], stored["optimizer"]["state"])
    assert_close(run.step(stored["grads"]).step(stored["grads"]).params, stored["params_after"], atol=3e-3)


def branches_of(opt):
    return {name: group["branch"][0] for group in opt.param_groups for name in group["param_names"]}


class TestMuonWithAdamW:
    @pytest.mark.exhaustive
    def test_gpt2_with_its_tied_head(self, capsys):
        config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
        opt = gradtx_adapters.MuonWithAdamW(transformers.GPT2LMHeadModel(config), 0.1, adamw_lr=0.2, compile=False)
        found = branches_of(opt)
        assert [name.split(".")[-2] for name in found if found[name] == "muon"] == [
            "c_attn",
            "c_proj",
            "c_fc",
            "c_proj",
        ]
        assert [name for name in found if found[name] == "adamw"] == [
            "transformer.wte.weight",
            "transformer.wpe.weight",
        ]
        assert sorted((group["lr"], group["weight_decay"]) for group in opt.param_groups) == [
            (0.1, 0.1),
            (0.2, 0),
            (0.2, 0.1),
        ]
        assert "muon: hidden matrices, 4 tensors with 768 elements: transformer.h.*.attn" in capsys.readouterr().out

    def test_plain_model_with_a_convolution_and_a_weight_that_is_tied_to_the_embedding(self):
        layers = [
            nn.Linear(4, 4),
            nn.Embedding(4, 4),
            nn.Conv1d(4, 4, 3),
            nn.Linear(4, 6),
            nn.Linear(6, 6),
            nn.Linear(6, 2),
        ]
        layers[0].weight = layers[1].weight
        model = nn.Sequential(*layers)
        tx = gx.muon_with_adamw(model, split={"3.*": 3}, adamw_for="4.weight", verbose=False)
        found = branches_of(gx.Optimizer(torch.compile(model).named_parameters(), pickle.loads(pickle.dumps(tx))))
        weights = {name.split(".")[1]: label for name, label in found.items() if "weight" in name}
        assert weights == {"0": "adamw", "2": "muon_flatten", "3": "muon_split1", "4": "adamw", "5": "adamw"}

    def test_misuse_is_named(self):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        with pytest.raises(TypeError, match="the model itself"):
            gx.muon_with_adamw(model.parameters())
        with pytest.raises(ValueError, match=r"'\*qkv\*' of split matches none"):
            gx.muon_with_adamw(model, split={"*qkv*": 3})
        with pytest.raises(ValueError, match="named_parameters"):
            gx.Optimizer(model.parameters(), gx.muon_with_adamw(model))


@pytest.mark.parametrize("make", [gx.soap, gx.shampoo])
def test_resume_on_a_transposed_weight_has_the_same_bits(make, compile):
    tx, grad = make(precondition_frequency=1), torch.randn(3, 3)
    first = Run(tx, torch.randn(3, 3).T, compile).step(grad)
    second = Run(tx, first.p, compile)
    second.opt.load_state_dict(saved_and_loaded(first.opt.state_dict()))
    assert not second.p.is_contiguous()
    assert_same_bits(*(run.step(grad).step(grad).snapshot() for run in (first, second)))


@pytest.mark.parametrize("wrap", [lambda tx: tx, gx.fuse], ids=["plain", "fused"])
@pytest.mark.parametrize("make", [gx.soap, gx.shampoo, gx.muon])
def test_pure_call_gives_the_same_under_autocast(make, wrap):
    tx, params, results = wrap(make()), torch.randn(4, 3), []
    for is_enabled in (True, False):
        with torch.autocast("cpu", enabled=is_enabled):
            results.append(tx(tx(tx.init(params), params.sin(), params)[1], params.cos(), params))
    assert_same_bits(*results)


def muon_names(model):
    opt = gx.Optimizer(model.named_parameters(), gx.muon_with_adamw(model, verbose=False))
    groups = [group for group in opt.param_groups if group["branch"][0].startswith("muon")]
    return {name for group in groups for name in group["param_names"]}


def test_weight_norms_tables_and_gains_and_decay_rates_get_adamw():
    weight_norm, nn = torch.nn.utils.parametrizations.weight_norm, torch.nn
    layers = {"table": weight_norm(nn.Embedding(9, 4)), "mixer": weight_norm(nn.Linear(4, 4)), "head": nn.Linear(4, 9)}
    layers["mixer"].A_log = nn.Parameter(torch.ones(4, 3))
    assert muon_names(nn.ModuleDict(layers)) == {"mixer.parametrizations.weight.original1"}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "options", [{"target_modules": ["wte", "c_fc"]}, {"target_modules": ["c_fc"], "trainable_token_indices": [1, 2]}]
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pefts_embeddings_get_adamw(options):
    import peft

    config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    model = peft.get_peft_model(transformers.GPT2LMHeadModel(config), peft.LoraConfig(r=2, **options))
    trained = {name for name, param in model.named_parameters() if param.requires_grad}
    assert trained > muon_names(model) & trained == {name for name in trained if "c_fc" in name}
