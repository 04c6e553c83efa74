"""The graph's printer and verifier, the levels of `explain`, and kernels that branches share."""

import dataclasses
import re
from pathlib import Path

import pytest
import torch

import gradtx as gx
from gradtx.compiler.ir import nodes
from gradtx.compiler.ir.operations import OPERATIONS, Op
from gradtx.compiler.ir.verifying import InvalidGraph, verify
from tests.support.planning import planned
from tests.support.runs import Run, assert_close, full_stack, random_tree
from tests.support.user_rules import rule


def test_every_operation_is_spelled_for_each_back_end():
    assert set(OPERATIONS) == set(Op)


def test_each_level_shows_the_same_nodes():
    tx = gx.chain(full_stack(), rule(lambda g, p: g.sort().values))
    opt = Run(tx, random_tree(0, shapes={"w": (2, 3)})).opt
    graph, plan, source = map(opt.explain, ("graph", "plan", "source"))
    defined = re.findall(r"^(%\d+)", graph, re.MULTILINE)
    assert len(defined) == len(set(defined))
    assert set(re.findall(r"%\d+", graph)) == set(defined)
    assert "= state 'exp_avg'" in graph
    assert "because it uses sort" in graph
    (second_moment,) = re.findall(r"^(%\d+).*state 'exp_avg_sq'", graph, re.MULTILINE)
    assert re.search(rf"stores[% \d]*{second_moment}\b", plan)
    assert source.count('extern "C" void kernel') > 3
    assert opt.explain().startswith("Compiled with C++")


def test_level_that_does_not_exist_is_refused_or_explained():
    with pytest.raises(ValueError, match=r"\['graph', 'plan', 'loops', 'source'\], but is 'code'"):
        Run(gx.sgd(0.1), 1.0).opt.explain("code")
    assert "no graph" in Run(gx.sgd(0.1), 1.0, False).opt.explain("graph")


def first(step, kind, has_axes=True):
    return next(node for node in step.nodes() if isinstance(node, kind) and bool(node.axes) == has_axes)


def write_twice(step):
    store = first(step, nodes.Store)
    step.writes.append(store.graph.add(dataclasses.replace(store, args=(store.target, store.value + 1))))


FAULTS = {
    "wrong dtypes": lambda step: setattr(first(step, nodes.Elementwise), "dtype", torch.int32),
    "other axes than its arguments": lambda step: setattr(first(step, nodes.Elementwise), "axes", ()),
    "axes that its family lacks": lambda step: setattr(first(step, nodes.Gradient), "axes", (0, 5)),
    "should have 2 arguments": lambda step: setattr(node := first(step, nodes.Store), "args", node.args[:1]),
    "comes before its arguments": lambda step: setattr(first(step, nodes.Store), "id", 0),
    "outside its row": lambda step: setattr(first(step, nodes.GivenScalar, False), "position", 99),
    "does not reduce": lambda step: setattr(first(step, nodes.Reduce, False), "domain", ()),
    "computes with an opaque": lambda step: setattr(first(step, nodes.Gradient), "why_opaque", "it"),
    "writes what is only read": lambda step: setattr(
        node := first(step, nodes.Store), "args", (first(step, nodes.Gradient), node.value)
    ),
    "writes a node twice": write_twice,
}


@pytest.mark.parametrize("complaint", FAULTS)
def test_verifier_finds_a_planted_fault(complaint):
    step = planned(gx.chain(gx.clip_by_global_norm(1.0), gx.sgd(0.1)), [(3, 4)])[1].plan.step
    verify(step)
    FAULTS[complaint](step)
    with pytest.raises(InvalidGraph, match=complaint):
        verify(step)


def branches(count, build):
    tx = gx.partition({f"p{index}": build(0.01 * (index + 1)) for index in range(count)})
    return tx, random_tree(0, shapes={f"p{index}": (2, index + 1) for index in range(count)})


def test_equal_branches_run_the_kernels_of_one():
    texts = []
    for count in (1, 10, 30, 100):
        tx, params = branches(count, gx.adamw)
        eager, fast = (Run(tx, params, compile).train(range(2)) for compile in (False, True))
        assert_close(fast.snapshot(), eager.snapshot())
        texts.append((fast.opt.explain("source"), fast.opt.explain().splitlines()[0].split(", ")[-1]))
    assert len(set(texts)) == 1


@pytest.mark.parametrize(
    "build",
    [lambda lr: gx.adamw(gx.schedules.cosine(lr, 5)), lambda lr: gx.chain(gx.clip_by_global_norm(lr), gx.sgd(1.0))],
    ids=["schedule", "norm"],
)
def test_branches_with_values_of_their_own_keep_them_and_share_their_loops(build):
    counts = []
    for count in (2, 20):
        tx, params = branches(count, build)
        tx = gx.chain(gx.record("grad"), tx)
        eager, fast = (Run(tx, params, compile).train(range(3)) for compile in (False, True))
        assert_close((fast.snapshot(), dict(fast.opt.metrics)), (eager.snapshot(), dict(eager.opt.metrics)))
        counts.append(fast.opt.explain("source").count("omp parallel"))
    assert counts[0] == counts[1]


def test_branches_that_differ_only_in_a_constant_are_not_merged():
    tx = gx.partition({"a": rule(lambda g, p: g * 2), "b": rule(lambda g, p: g * 3)})
    run = Run(tx, {"a": [0.0], "b": [0.0]}).step({"a": [1.0], "b": [1.0]})
    assert [param.item() for param in run.params.values()] == [2, 3]


def test_only_one_file_reads_torchs_private_names():
    root = Path(gx.__file__).parents[1]
    private = re.compile(
        r"torch(\.\w+)*\._[a-zA-Z]|\._(version|schema|spec|local_tensor|cdata|indices|values)\b(?<!self\._values)"
    )
    sources = [*root.glob("gradtx/**/*.py"), *root.glob("adapters/**/*.py")]
    assert [path.name for path in sources if private.search(path.read_text())] == ["torch_internals.py"]
