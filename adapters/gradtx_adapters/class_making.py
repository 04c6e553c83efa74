"""Makes optimizer classes for trainers, which call `Class(params, lr=..., **keywords)`, often with text for values."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import nn
from torch.optim.optimizer import ParamsT

from gradtx.config.reading import parameters_of, read_arguments
from gradtx.core import Transform
from gradtx.core.messages import brief
from gradtx_adapters.optim.optimizer import Optimizer

F = TypeVar("F", bound=Callable[..., None])

_OPTIONS = {
    name: each
    for name, each in inspect.signature(Optimizer).parameters.items()
    if each.kind is each.KEYWORD_ONLY and name not in ("lr", "weight_decay")
}


def reads_text(init: F) -> F:
    """Decorate an `__init__` that passes further keywords to `Optimizer`, so that any argument may be text."""

    @functools.wraps(init)
    def reading(self: Optimizer, /, *args: Any, **keywords: Any) -> None:
        own = list(inspect.signature(init).parameters)[1:]
        positional = [read_arguments(init, {name: each})[name] for name, each in zip(own[1:], args[1:], strict=False)]
        given = {own[0]: keywords.pop(own[0])} if own[0] in keywords else {}  # Param groups are no config.
        given |= read_arguments(init, {name: each for name, each in keywords.items() if name in own})
        init(
            self, *args[:1], *positional, **_read_options({n: v for n, v in keywords.items() if n not in own}), **given
        )

    return cast(F, reading)


def _read_options(keywords: dict[str, Any]) -> dict[str, Any]:
    flags = {name: each for name, each in keywords.items() if name in _OPTIONS}
    return keywords | read_arguments(Optimizer.__init__, flags)


class FactoryOptimizer(Optimizer):
    """The base of the classes that `optimizer_class` makes."""

    _factory: Callable[..., Transform]

    def __init__(self, params: ParamsT | nn.Module, *args: Any, **keywords: Any) -> None:
        factory = type(self)._factory
        parameters, others = parameters_of(factory)
        if next((each.annotation for each in parameters.values()), None) is nn.Module:
            args = params, *args
        takes = {name for name in keywords if name in parameters or (others is not None and name not in _OPTIONS)}
        options = {name: keywords.pop(name) for name in list(keywords) if name not in takes}
        names = [name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
        leading = read_arguments(factory, dict(zip(names, args, strict=False)))
        tx = factory(*leading.values(), *args[len(leading) :], **read_arguments(factory, keywords))
        if not isinstance(tx, Transform):
            raise TypeError(f"The factory of {type(self).__name__} must return a transform, but gave {brief(tx)}.")
        super().__init__(
            params.named_parameters() if isinstance(params, nn.Module) else params, tx, **_read_options(options)
        )


def optimizer_class(factory: Callable[..., Transform], name: str | None = None) -> type[FactoryOptimizer]:
    """Make a class that takes the parameters, then the arguments of `factory`, and then the keywords of `Optimizer`.

    Any argument may be text, which is read as in a config. The class pickles if it is assigned to its name, at the top
    level of a module.

    Args:
        factory: It builds a chain. If its first argument is an `nn.Module`, the class takes a model, not parameters.
        name: The class's name. The default is the factory's, in CamelCase.

    >>> def clipped_lion(lr: float = 1e-4, max_norm: float = 1.0):
    ...     return gx.chain(gx.clip_by_global_norm(max_norm), gx.lion(lr))
    >>> ClippedLion = optimizer_class(clipped_lion)
    >>> ClippedLion([torch.ones(2, requires_grad=True)], lr="3e-4", state_dtype="int8").param_groups[0]["lr"]
    0.0003
    """
    if isinstance(factory, Transform) or not callable(factory):
        raise TypeError(
            f"optimizer_class takes a function that builds a chain, such as gradtx.soap, not {brief(factory)}."
        )
    own_name = getattr(factory, "__name__", "").strip("<>")
    name = "".join(word.capitalize() for word in own_name.split("_")) if name is None else name
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(f"optimizer_class needs a name that is an identifier, but got {brief(name)}. Pass name=.")

    def init(self: FactoryOptimizer, params: ParamsT | nn.Module, *args: Any, **keywords: Any) -> None:
        FactoryOptimizer.__init__(self, params, *args, **keywords)

    # Config libraries read a class's arguments from these.
    signature = vars(init)["__signature__"] = _signature(factory)
    init.__annotations__ = {
        n: each.annotation for n, each in signature.parameters.items() if each.annotation is not each.empty
    }
    init.__name__, init.__qualname__ = "__init__", f"{name}.__init__"
    members = {
        "__init__": init,
        "__doc__": f"`{own_name or name}` as a `torch.optim.Optimizer`. Further keywords go to `Optimizer`.",
        "__module__": sys._getframe(1).f_globals.get("__name__", __name__),
        "_factory": staticmethod(factory),
    }
    return type(name, (FactoryOptimizer,), members)


def _signature(factory: Callable[..., Transform]) -> inspect.Signature:
    own = dict(inspect.signature(factory).parameters)
    if next((each.annotation for each in parameters_of(factory)[0].values()), None) is nn.Module:
        del own[next(iter(own))]
    kinds = inspect.Parameter
    listed = [
        *(kinds(name, kinds.POSITIONAL_OR_KEYWORD) for name in ("self", "params")),
        *(
            each.replace(kind=max(each.kind, kinds.POSITIONAL_OR_KEYWORD))
            for each in own.values()
            if each.kind is not each.VAR_KEYWORD
        ),
        *(each for name, each in _OPTIONS.items() if name not in own),
        kinds("hyperparameters", kinds.VAR_KEYWORD),
    ]
    return inspect.Signature(listed)
