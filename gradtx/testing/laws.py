"""What every transform must do. A law takes a transform and an example, and raises if it is broken."""

import io
import itertools
import math
import pickle
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import optree
import torch
from torch import Tensor

import gradtx as gx
from gradtx.core.axes import STAND_IN_SIZES
from gradtx.core.blocks import FOUR_BITS
from gradtx.core.tree import Flattened, PyTree
from gradtx.testing.example import Example, copy_of, map_tensors
from gradtx.testing.long_run import SMALLEST, long_run

# The factors by which a size may differ. One update among millions may be far off and do no harm.
_NARROW_STATE_LIMITS = {"typical": 1.5, "distance": 1.5, "largest": 10.0}
# Four bits cannot hold a block's small elements, whose updates therefore shrink or are noise. None may blow up.
_FOUR_BIT_LIMITS = {"typical": 2.0, "distance": 2.0, "largest": 10.0}


def no_mutation(tx: gx.Transform, example: Example) -> None:
    """No argument is changed."""
    params = map_tensors(copy_of, example.params)
    state = tx.init(params)
    expect_same_bits(params, example.params, "init changed the parameters")
    for index, grads in enumerate(example.grads):
        arguments = {"state": state, "grads": map_tensors(copy_of, grads), "params": params}
        before = map_tensors(torch.clone, (arguments, example.inputs))
        _, state = tx(*arguments.values(), **example.inputs_at(tx, index))
        expect_same_bits((arguments, example.inputs), before, f"step {index} changed an argument")


def deterministic(tx: gx.Transform, example: Example) -> None:
    """Equal inputs give equal outputs."""
    expect_same_bits(list(example.steps(tx)), list(example.steps(tx)), "two runs differ")


def structure(tx: gx.Transform, example: Example) -> None:
    """Updates have the structure and the shapes of the parameters."""
    tree = Flattened(example.params)
    for grads, (updates, _) in zip(example.grads, example.steps(tx), strict=True):
        given = tree.match(grads, "grads")
        for name, update in tree.match(updates, "updates").items():
            _expect(update is not None or given[name] is None, f"{name} has a gradient but no update")


def state_layout(tx: gx.Transform, example: Example) -> None:
    """The state keeps the keys, shapes and dtypes that `init` gave it."""

    def layout(state: PyTree) -> dict[str, object]:
        return {name: (entry.shape, entry.dtype) for name, entry in _named(state).items()}

    for index, (_, state) in enumerate(example.steps(tx)):
        _expect(layout(state) == layout(tx.init(example.params)), f"step {index} changed the state's layout")


def finite(tx: gx.Transform, example: Example) -> None:
    """Ordinary finite input, zero gradients included, gives finite output."""
    zeros = map_tensors(torch.zeros_like, example.params)
    for grads in (example.grads, [zeros, *example.grads, zeros]):
        for index, (updates, state) in enumerate(Example(example.params, grads, example.inputs).steps(tx)):
            for name, tensor in _named({"updates": updates, "state": state}).items():
                step = f"step {index}" + ("" if grads is example.grads else ", after a first step of zero gradients")
                _expect(bool(_comparable(tensor).isfinite().all()), f"{name} is not finite at {step}")


def no_host_reads(tx: gx.Transform, example: Example) -> None:
    """No tensor's value is read on the host, where a GPU would have to be waited for."""
    list(example.steps(tx))  # A fault of another kind should not be blamed on the host.
    on_meta = map_tensors(lambda tensor: tensor.to("meta"), (example.params, example.grads, example.inputs))
    try:
        list(Example(*on_meta).steps(tx))
    except (RuntimeError, TypeError) as error:
        raise AssertionError(f"it cannot run on tensors whose values are out of reach: {error}") from error


def gates(tx: gx.Transform, example: Example) -> None:
    """A closed gate leaves no trace in the state or in later steps, even with NaN gradients."""
    guarded = gx.chain(gx.skip_nonfinite(), tx)
    params, ruined = example.params, map_tensors(lambda param: torch.full_like(param, math.nan), example.params)
    state = guarded.init(params)
    has_elements = any(param.numel() for param in Flattened(params).tensors.values())
    for index, expected in enumerate(list(example.steps(guarded)) if has_elements else ()):
        updates, held = guarded(state, ruined, params, **example.inputs_at(tx, index))
        expect_same_bits(_without_metrics(held), _without_metrics(state), "a skipped step changed the state")
        # Arithmetic may change which NaN a NaN is.
        after, before = (map_tensors(torch.nan_to_num, each) for each in (gx.apply_updates(params, updates), params))
        expect_same_bits(after, before, "a skipped step changed a parameter")
        updates, state = guarded(held, example.grads[index], params, **example.inputs_at(tx, index))
        state["chain"] = expected[1]["chain"]  # It has counted the skip.
        expect_same_bits((updates, state), expected, "a skipped step changed the steps after it")
        params = gx.apply_updates(params, updates)
    if not any(rule.gate == "wait" for placed in tx._resolved.stages for rule in placed.stage.rules):
        _check_element_gate(gx.chain(gx.mask_zero_grads(), tx), example)


def resume(tx: gx.Transform, example: Example) -> None:
    """A run that is saved halfway, and loaded into a new optimizer, ends with the same bits."""
    pickled = pickle.dumps(tx)
    unbroken = train(pickle.loads(pickled), example, compile=False)
    half = len(example.grads) // 2 or 1
    first = train(pickle.loads(pickled), Example(example.params, example.grads[:half], example.inputs), compile=False)
    stream = io.BytesIO()
    torch.save(first.state_dict(), stream)
    parameters = {name: copy_of(param.detach()).requires_grad_() for name, param in snapshot(first)["params"].items()}
    second = _optimizer(parameters, pickle.loads(pickled), compile=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The checkpoint has NaN")  # Extreme gradients may overflow the state.
        second.load_state_dict(torch.load(io.BytesIO(stream.getvalue()), weights_only=True))
    for index in range(half, len(example.grads)):
        example.set_grads(parameters, index)
        second.step(None, **example.inputs_at(tx, index))
    expect_same_bits(snapshot(second), snapshot(unbroken), "the resumed run differs")


def narrow_state(tx: gx.Transform, example: Example) -> None:
    """Over a long run, updates with narrow state keep the size that they have in float32. In 4 bits they may shrink."""
    for parameter, kind, last_step, sizes in long_run(tx, example):
        for dtype, measure in itertools.product(sizes, _NARROW_STATE_LIMITS):
            got, expected = (getattr(sizes[each], measure) for each in (dtype, torch.float32))
            # Where a run ends up may cancel to nothing in float32.
            slack = sizes[torch.float32].largest * (measure == "distance")
            if dtype == FOUR_BITS:
                holds = kind == SMALLEST or got <= _FOUR_BIT_LIMITS[measure] * expected + slack
            else:
                holds = max(got, expected) <= _NARROW_STATE_LIMITS[measure] * min(got, expected) + slack
            _expect(
                not math.isfinite(expected) or (math.isfinite(got) and holds),
                f"with {dtype} state and {kind} gradients, the {measure} {'moved by' if slack else 'update of'} "
                f"{parameter} is {got:.3g} in the steps up to {last_step}, but {expected:.3g} in float32. Find the "
                'entry that needs more bits, and pass min_state_bits={"entry": 8}, 16 or 32 to per_tensor or stage.',
            )


def compiled(tx: gx.Transform, example: Example) -> None:
    """The compiled optimizer agrees with the eager one."""
    fast, eager = (train(tx, example, compile=choice) for choice in (True, False))
    has_elements = any(param.numel() for param in fast.param_groups[0]["params"])
    _expect(not has_elements or fast.explain().startswith("Compiled"), f"nothing was compiled: {fast.explain()}")
    got, expected = snapshot(fast), snapshot(eager)
    precision = 0.0
    for name, start in example.parameters().items():
        param = expected["params"][name]
        # The last bit of a result can tip the rounding of a parameter, which then shows in its state too.
        rounding = 4 * torch.finfo(param.dtype).eps * _largest(param)
        precision = max(precision, torch.finfo(param.dtype).eps)
        _expect_close(got["params"][name], param, rounding + 1e-3 * _largest(param - start.detach()), name)
        for key, entry in expected["state"][name].items():
            if _is_codes(entry):  # A last bit can tip a code, now and then.
                _expect_near_codes(got["state"][name][key], entry, f"{key} of {name}")
                continue
            share = 2e-2 if 2 in (entry.dtype.itemsize, param.dtype.itemsize) else 1e-4
            limit = share * _largest(entry) + rounding * (param.dtype.itemsize == 2)
            _expect_close(got["state"][name][key], entry, limit, f"the state {key} of {name}")
    for name, value in (_named(expected["shared"]) | dict(eager.metrics)).items():
        other = (_named(got["shared"]) | dict(fast.metrics))[name]
        _expect_close(other, value, max(1e-3, 4 * precision) * _largest(value) + 1e-5, name)


def fused(tx: gx.Transform, example: Example) -> None:
    """The fused pure call agrees with the plain one, and changes no argument."""
    fast, params = gx.fuse(tx), example.params
    state = tx.init(params)
    for index, grads in enumerate(example.grads):
        arguments = {"state": state, "grads": grads, "params": params}
        before = map_tensors(torch.clone, arguments)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "fuse runs")
            got = fast(state, grads, params, **example.inputs_at(tx, index))
        expect_same_bits(arguments, before, f"step {index} changed an argument when fused")
        updates, state = tx(state, grads, params, **example.inputs_at(tx, index))
        ours, theirs = _named(got), _named((updates, state))
        _expect(ours.keys() == theirs.keys(), f"{sorted(ours.keys() ^ theirs.keys())} came or went when fused")
        # The last bit of a result can tip the rounding of a 16-bit parameter, or of narrow state.
        leaves = Flattened(params).tensors.values()
        rounding = max((torch.finfo(each.dtype).eps * _largest(each) for each in leaves), default=0)
        for name, expected in theirs.items():
            _expect(ours[name].dtype == expected.dtype, f"{name} is {ours[name].dtype} when fused")
            if _is_codes(expected):
                _expect_near_codes(ours[name], expected, name)
                continue
            share = 1e-3 if expected.dtype.itemsize > 2 else 2e-2
            _expect_close(ours[name], expected, share * _largest(expected) + 4 * rounding + 1e-6, name)
        moved = gx.apply_updates(params, got[0])
        expect_same_bits(moved, gx.apply_updates(params, map_tensors(torch.clone, got[0])), "apply_updates differs")
        params = gx.apply_updates(params, updates)


LAWS: Mapping[str, Callable[[gx.Transform, Example], None]] = {
    law.__name__: law
    for law in (
        no_mutation,
        deterministic,
        structure,
        state_layout,
        finite,
        no_host_reads,
        gates,
        resume,
        narrow_state,
        compiled,
        fused,
    )
}


def train(tx: gx.Transform, example: Example, compile: bool) -> "gx.Optimizer":
    parameters = example.parameters()
    optimizer = _optimizer(parameters, tx, compile)
    for index in range(len(example.grads)):
        example.set_grads(parameters, index)
        optimizer.step(None, **example.inputs_at(tx, index))
    return optimizer


def _optimizer(parameters: dict[str, Tensor], tx: gx.Transform, compile: bool) -> "gx.Optimizer":
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* learning rate")  # The laws hold for a part of an optimizer too.
        return gx.Optimizer(parameters.items(), tx, compile=compile)


def snapshot(optimizer: "gx.Optimizer") -> dict[str, Any]:
    groups = optimizer.param_groups
    named = [pair for group in groups for pair in zip(group["param_names"], group["params"], strict=True)]
    return {
        "params": {name: param.detach() for name, param in named},
        "state": {name: optimizer.state[param] for name, param in named},
        "shared": groups[0]["gradtx"]["shared"],
    }


def expect_same_bits(got: PyTree, expected: PyTree, complaint: str) -> None:
    ours, theirs = _named(got), _named(expected)
    _expect(ours.keys() == theirs.keys(), f"{complaint}: {sorted(ours.keys() ^ theirs.keys())} came or went")
    for name, tensor in ours.items():
        _expect(torch.equal(_bits(tensor), _bits(theirs[name])), f"{complaint}: {name} is {tensor}, not {theirs[name]}")


def _check_element_gate(masked: gx.Transform, example: Example) -> None:
    tree = Flattened(example.params)
    states = [masked.init(example.params), *(state for _, state in example.steps(masked))]
    for grads, (old, new) in zip(example.grads, itertools.pairwise(states), strict=True):
        for placed, (name, grad) in itertools.product(masked._resolved.stages, tree.match(grads, "grads").items()):
            stage, before, after = placed.stage, *(each.get(placed.name, {}).get("params", {}) for each in (old, new))
            if grad is None or grad.numel() < 2 or name not in before or any(rule.always for rule in stage.rules):
                continue
            if placed.is_rotated:  # Its elements are not the parameter's.
                continue
            specs, sizes = stage.describe(grad, before[name], name), STAND_IN_SIZES[: grad.ndim]
            # On a stand-in, no entry has an element for each of the gradient's by chance.
            made = stage.describer_for(name).initial.made(sizes, grad.dtype)
            for key, spec in specs.items():
                is_reshaped = key in made and math.prod(made[key][0]) == math.prod(sizes) and 1 not in grad.shape
                if (spec.is_elementwise or is_reshaped) and key not in stage.unmasked and not spec.extras:
                    held, was = (each[name][key].reshape(grad.shape)[grad == 0] for each in (after, before))
                    advice = (
                        "its codec must keep what it decoded" if spec.is_encoded else f"give it the shape of {name}"
                    )
                    expect_same_bits(held, was, f"a mask did not hold {key}; {advice}")


def _expect(condition: bool, complaint: str) -> None:
    if not condition:
        raise AssertionError(complaint)


def _expect_close(got: Tensor, expected: Tensor, limit: float, name: str) -> None:
    is_close = torch.isclose(got.to(torch.complex128), expected.to(torch.complex128), 0, limit, equal_nan=True)
    _expect(bool(is_close.all()), f"{name} is {got} when compiled, but {expected} eagerly")


def _is_codes(entry: Tensor) -> bool:
    return entry.itemsize == 1 and entry.dtype != torch.bool


def _expect_near_codes(got: Tensor, expected: Tensor, name: str) -> None:
    differing = (got.view(torch.int8).int() - expected.view(torch.int8).int()).abs() > 1
    _expect(int(differing.sum()) <= 0.05 * got.numel(), f"the codes in {name} differ when compiled")


def _comparable(tensor: Tensor) -> Tensor:
    """torch has few operations for float8."""
    return tensor.float() if tensor.itemsize == 1 else tensor


def _largest(tensor: Tensor) -> float:
    return float(tensor.to(torch.complex128).abs().nan_to_num(0, 0).max()) if tensor.numel() else 0.0


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _named(tree: PyTree) -> dict[str, Tensor]:
    paths, leaves, _ = optree.tree_flatten_with_path(tree)
    return {".".join(map(str, path)) or "it": leaf for path, leaf in zip(paths, leaves, strict=True)}


def _without_metrics(state: PyTree) -> PyTree:
    return {name: {key: part for key, part in parts.items() if key != "metrics"} for name, parts in state.items()}
