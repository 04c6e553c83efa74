"""Making a transform from rules."""

from collections.abc import Iterable, Mapping
from typing import Any

from gradtx.core.calls import factory
from gradtx.core.hyperparameters import HyperparameterSpec, is_numeric
from gradtx.core.randomness import RANDOM_KEY, SEED
from gradtx.core.rules import Function, Rule, each_tensor, names, signature_keywords
from gradtx.core.stages import RESERVED, Initializer, Stage
from gradtx.core.transform import Transform


@factory
def per_tensor(
    name: str,
    update: Function | Rule,
    init: Function | None = None,
    *,
    min_state_bits: Mapping[str, int] | None = None,
    **hyperparameters: Any,
) -> Transform:
    """Make a transform from a rule for one tensor.

    Args:
        name: The key under which the stage's state is stored.
        update: `(state, grad, param, **keywords) -> (update, state)`. A keyword is one of the hyperparameters, a
            value that an earlier stage offers, or else an input of the step, such as `loss`. The keyword `random_key`
            gets a key for `normal` and `uniform`, which depends on the hyperparameter `seed` if there is one.
        init: `(param) -> state`, a dict of tensors.
        min_state_bits: For entries that lose too much in few bits, the number of bits that they need, 8, 16 or 32,
            such as `{"slow": 16}`. It is stored that wide under any `state_dtype` or codec. The test kit's law
            `narrow_state` finds the entries that need it.
        **hyperparameters: Defaults. Numbers reach the rule as 0-dim tensors and can change on any step. Any
            other value is passed on as it is.

    >>> def update(state, grad, param, *, power):
    ...     return grad.sign() * grad.abs() ** power, state
    >>> tx = gx.per_tensor("signed_power", update, power=0.5)
    >>> params = torch.zeros(2)
    >>> tx(tx.init(params), torch.tensor([4.0, -9.0]), params)[0]
    tensor([ 2., -3.])
    """
    return stage(name, update, init=init, min_state_bits=min_state_bits, **hyperparameters)


@factory
def stage(
    name: str,
    *rules: Function | Rule,
    init: Function | None = None,
    init_shared: Function | None = None,
    unmasked: Iterable[str] = (),
    eval_weights: Function | None = None,
    min_state_bits: Mapping[str, int] | None = None,
    **hyperparameters: Any,
) -> Transform:
    """Make a transform from several rules, which run in order and share a state and hyperparameters.

    Args:
        name: The key under which the stage's state is stored.
        *rules: Functions decorated with `each_tensor` or `once`. A plain function is a rule for each tensor.
        init: `(param) -> state` of the `each_tensor` rules.
        init_shared: `(zero) -> state` of the `once` rules, where `zero` is a float32 scalar on the device.
        unmasked: Entries of the parameter's shape that are updated even where elements are masked, and are never stored
            in fewer bits. An entry named "step" is always treated so.
        eval_weights: `(state, param, **hyperparameters) -> weights` to evaluate with.
        min_state_bits: As for `per_tensor`.
        **hyperparameters: As for `per_tensor`.

    >>> def double(state, grad, param):
    ...     return 2 * grad, state
    >>> tx, p = gx.stage("twice", double, double), torch.ones(1)
    >>> tx(tx.init(p), p, p)[0]
    tensor([4.])
    """
    declared = tuple(rule if isinstance(rule, Rule) else each_tensor()(rule) for rule in rules)
    evaluate = Rule(eval_weights, True, *signature_keywords(eval_weights, ("state", "param"))) if eval_weights else None
    for key in hyperparameters:
        if key in RESERVED:
            raise ValueError(f"{name}: {key!r} is a reserved keyword, so a hyperparameter cannot have that name.")
        users = (*declared, *filter(None, [evaluate]))
        if not any(rule.takes(key) or (key == SEED and RANDOM_KEY in rule.required) for rule in users):
            raise TypeError(f"{name} has the hyperparameter {key!r}, but no rule of it takes that keyword.")
    built = Stage(
        name,
        declared,
        init=Initializer(init) if init else None,
        init_shared=Initializer(init_shared) if init_shared else None,
        hyperparameters=tuple(
            HyperparameterSpec(key, value) for key, value in hyperparameters.items() if is_numeric(value)
        ),
        fixed={key: value for key, value in hyperparameters.items() if not is_numeric(value)},
        unmasked=("step", *names(unmasked)),
        eval_weights=evaluate,
        min_state_bits={} if min_state_bits is None else min_state_bits,
    )
    return Transform((built,))
