"""Features together: all ways to run a chain agree, a resume is exact, and a skip leaves no trace."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import gradtx as gx
from gradtx_adapters.optim import in_backward
from tests.support.catalogue import OPTIMIZERS
from tests.support.planning import without_kernels
from tests.support.runs import assert_same_bits, exhaustive, random_tree, saved_and_loaded
from tests.support.user_rules import in_absmax_blocks, in_scaled_int16

# The table is large enough for int8. A square matrix has no null space in which a basis could be anything.
SHAPES = {"table": (72, 66), "weight": (6, 6), "bias": (5,)}
FOR_MATRICES = ("muon", "normuon", "soap", "shampoo")
STEPS = 6
CODECS = {
    "none": lambda tx: tx,
    "bfloat16": lambda tx: gx.with_state_dtype(tx, torch.bfloat16),
    "int8": lambda tx: gx.with_state_dtype(tx, torch.int8),
    "int4": lambda tx: gx.with_state_dtype(tx, torch.int4),
    "users": in_scaled_int16,
    "users_blocks": lambda tx: in_absmax_blocks(tx, torch.float8_e5m2),
}


@dataclass(frozen=True)
class Case:
    optimizer: str
    for_weight: str | None  # In a branch of its own.
    dtype: torch.dtype
    codec: str
    rounding: str
    guard: str
    masks: bool
    clips: bool
    window: int
    sparse: bool
    missing: frozenset  # Of (step, name): these gradients are None.
    resume_at: int
    skip_at: int

    @property
    def can_step_inside_backward(self):
        return self.guard == "loss" and not self.clips and "prodigy" not in (self.optimizer, self.for_weight)

    def chain(self):
        tx = OPTIMIZERS[self.optimizer]()
        if self.for_weight:
            tx = gx.partition({"weight": OPTIMIZERS[self.for_weight]()}, default=tx)
        return gx.chain(
            gx.skip_nonfinite() if self.guard == "gradients" else gx.skip_on_spike(4, watch=["loss"]),
            *[gx.accumulate(self.window)] * (self.window > 1),
            *[gx.clip_by_global_norm(10.0)] * self.clips,
            *[gx.mask_zero_grads()] * self.masks,
            CODECS[self.codec](tx),
            getattr(gx, self.rounding)(),
        )

    def params(self):
        return random_tree(0, self.dtype, SHAPES, scale=0.01)

    def batches(self, with_spike=False):
        """For each step the loss, the table's rows that are used, and the gradients."""
        for step in range(STEPS):
            grads, rows = random_tree(step + 1, self.dtype, SHAPES), torch.arange(step % 3, 72, 3 + step)
            grads["table"] = torch.zeros_like(grads["table"]).index_copy(0, rows, grads["table"][rows])
            if with_spike and step == self.skip_at:
                yield math.nan, rows, {name: grad * math.nan for name, grad in grads.items()}
            yield 1.0, rows, {name: None if (step, name) in self.missing else grad for name, grad in grads.items()}


cases = st.builds(
    Case,
    optimizer=st.sampled_from([name for name in OPTIMIZERS if name not in FOR_MATRICES]),
    for_weight=st.none() | st.sampled_from(FOR_MATRICES) | st.sampled_from(list(OPTIMIZERS)),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]),
    codec=st.sampled_from(list(CODECS)),
    rounding=st.sampled_from(["kahan", "stochastic_round"]),
    guard=st.sampled_from(["loss", "loss", "gradients"]),
    masks=st.booleans(),
    clips=st.sampled_from([False, False, True]),
    window=st.integers(1, 2),
    sparse=st.booleans(),
    missing=st.frozensets(st.tuples(st.integers(0, STEPS - 1), st.sampled_from(["table", "weight"])), max_size=5),
    resume_at=st.integers(0, STEPS - 1),
    skip_at=st.integers(0, STEPS - 1),
)


def through_optimizer(case, *, resumes=False, with_spike=False, **options):
    def built(values):
        params = {name: value.detach().clone().requires_grad_() for name, value in values.items()}
        return params, gx.Optimizer(params.items(), case.chain(), **options)

    params, opt = built(case.params())
    for step, (loss, rows, grads) in enumerate(case.batches(with_spike)):
        if resumes and step == case.resume_at:
            saved = saved_and_loaded(opt.state_dict())
            params, opt = built(params)
            opt.load_state_dict(saved)
        used = params | {"table": torch.nn.functional.embedding(rows, params["table"], sparse=case.sparse)}
        grads = {name: grad[rows] if name == "table" else grad for name, grad in grads.items() if grad is not None}
        opt.observe(**dict.fromkeys(opt.inputs, loss))
        torch.autograd.backward([used[name] * 1 for name in grads], list(grads.values()))
        opt.step()
        opt.zero_grad()
    assert len(opt.skips()) == with_spike
    return {name: param.detach() for name, param in params.items()}, [opt.state[each] for each in params.values()]


def through_calls(case, tx):
    params = case.params()
    state = tx.init(params)
    for loss, _, grads in case.batches():
        updates, state = tx(state, grads, params, **{"loss": loss} if case.guard == "loss" else {})
        params = gx.apply_updates(params, updates)
    return params


def assert_agrees(case, got, expected):
    """Against the way that each weight has come. A last bit can tip a code, a 16-bit weight or a sign."""
    for name, start in case.params().items():
        is_exact = case.codec == "none" and case.dtype.itemsize > 2
        is_matrix_rule = name == "weight" and case.for_weight in FOR_MATRICES
        share = 1e-3 if is_exact and not is_matrix_rule else 0.05
        ours, theirs = got[name].double(), expected[name].double()
        limit = share * (theirs - start).norm() + torch.finfo(case.dtype).eps * theirs.norm()
        assert (ours - theirs).norm() <= limit, name


def check(case):
    expected = through_optimizer(case, compile=False)[0]
    for tx in (case.chain(), gx.fuse(case.chain())):
        assert_agrees(case, through_calls(case, tx), expected)
    for is_inside in (False, True)[: 1 + case.can_step_inside_backward]:
        for compile in (False, True):
            options = {"compile": compile, "in_backward": is_inside}
            plain = through_optimizer(case, **options)
            assert_agrees(case, plain[0], expected)
            resumed = through_optimizer(case, resumes=True, with_spike=True, **options)
            if is_inside and case.sparse and not compile:  # Whatever shares the table's portion is not interpreted.
                assert_agrees(case, resumed[0], plain[0])
            else:
                assert_same_bits(resumed, plain)


@pytest.mark.parametrize(("builds", "count"), [(False, 10), exhaustive(True, 3)])
def test_features_work_together(builds, count):
    # With no least size, each tensor is stepped as its gradient arrives.
    with mock.patch.object(in_backward, "_LEAST_ELEMENTS", 1), nullcontext() if builds else without_kernels():
        settings(max_examples=count, phases=[Phase.generate])(given(cases)(check))()
