"""Everything that gradtx reads of torch's private names. Each has a substitute, or an error that names it.

`execution/native_check.cpp` also depends on torch's C++ objects. It is tested whenever it is loaded.
"""

import importlib
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])


def _missing(name: str) -> RuntimeError:
    return RuntimeError(f"gradtx needs {name}, which torch {torch.__version__} does not have. Upgrade gradtx.")


def _attribute(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise _missing(f"{type(owner).__name__}.{name}") from None


if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode
else:
    try:
        DispatchMode = importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode
    except (ImportError, AttributeError):
        raise _missing("TorchDispatchMode") from None

__all__ = ["DispatchMode"]


@contextmanager
def fake_tensors_unlogged() -> Iterator[None]:
    """A fake tensor logs each error with its whole trace, even one that is then caught."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def fake_tensors() -> AbstractContextManager[object]:
    """A mode in which new tensors have a device but no data. If it raises, gradtx learns less about a rule."""
    mode = _attribute(importlib.import_module("torch._subclasses.fake_tensor"), "FakeTensorMode")
    made: AbstractContextManager[object] = mode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
    return made


def schema(operation: object) -> Any:
    """The arguments of an ATen operation, and whether it writes to any."""
    return _attribute(operation, "_schema")


def named_arguments(operation: object, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those that an ATen operation was given, by name."""
    return dict(zip((each.name for each in schema(operation).arguments), args, strict=False)) | kwargs


def copy_each(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """On a GPU it takes one launch for many tensors."""
    if targets:
        _attribute(torch, "_foreach_copy_")(list(targets), list(values))


def version(tensor: Tensor) -> int:
    """A count that rises whenever the tensor is changed in place."""
    count: int = _attribute(tensor, "_version")
    return count


def object_address(tensor: Tensor) -> int:
    """Of the C++ object. Without it, the native check fails its test and the one in Python takes over."""
    return getattr(tensor, "_cdata", 0)


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether it is autograd's tensor of zeros, which has no memory."""
    return bool(_attribute(tensor, "_is_zerotensor")())


def dispatch_keys(tensor: Tensor) -> object:
    """A value that is equal for tensors whose memory has the same meaning."""
    if hasattr(torch._C, "_dispatch_keys"):
        return torch._C._dispatch_keys(tensor).raw_repr()
    return tensor.layout, tensor.is_neg(), tensor.is_conj(), tensor.is_inference(), is_zero_tensor(tensor)


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and the values of a COO tensor, which the public methods give only once it is coalesced."""
    return _attribute(tensor, "_indices")(), _attribute(tensor, "_values")()


def local_shard(dtensor: Any) -> Tensor:
    """The very tensor that a DTensor holds. `to_local()` may give a view of it, and is slow."""
    shard: Tensor = _attribute(dtensor, "_local_tensor")
    return shard


def with_shard(dtensor: Any, shard: Tensor) -> Tensor:
    """A DTensor like this one that holds `shard` itself."""
    made: Tensor = type(dtensor)(shard, shard_spec(dtensor), requires_grad=False)
    return made


def shard_spec(dtensor: Any) -> object:
    """A DTensor's mesh, placements and shape, as one object."""
    return _attribute(dtensor, "_spec")


def split_as_placed(placement: Any, tensor: Tensor, ranks: int) -> list[Tensor]:
    """The part of `tensor` that a placement gives each rank."""
    parts: list[Tensor] = _attribute(placement, "_split_tensor")(tensor, ranks, with_padding=False)[0]
    return parts


def is_flat_slice(param: Tensor) -> bool:
    """Whether FSDP1 has flattened the parameter."""
    return bool(getattr(param, "_fsdp_flattened", False) or getattr(param, "_is_flat_param", False))


def distributed_modules() -> list[torch.nn.Module]:
    """Every module that `fully_shard` or a function like it was applied to."""
    registry = sys.modules.get("torch.distributed._composable_state")
    return list(_attribute(registry, "_module_state_mapping")) if registry else []


def load_hooks(optimizer: torch.optim.Optimizer, when: str) -> list[Callable[..., Any]]:
    """Those that were registered to run "pre" or "post" `load_state_dict`."""
    return list(_attribute(optimizer, f"_optimizer_load_state_dict_{when}_hooks").values())


def set_unscales(optimizer: torch.optim.Optimizer, unscales: bool) -> None:
    """Tell `GradScaler` whether to leave unscaling to the optimizer. A torch that ignores this unscales itself."""
    vars(optimizer)["_step_supports_amp_scaling"] = unscales


def has_scaled(scaler: object) -> bool:
    """Whether a `GradScaler` has ever scaled a loss."""
    return vars(scaler).get("_scale") is not None


def accumulation_hooks(param: Tensor) -> list[object]:
    """Those of `register_post_accumulate_grad_hook`."""
    return list((_attribute(param, "_post_accumulate_grad_hooks") or {}).values())


def current_backward() -> int:
    """The number of the run of autograd's engine that is calling, or -1 if that run is about to end."""
    number: int = _attribute(torch._C, "_current_graph_task_id")()
    return number


def at_end_of_backward(callback: Callable[[], None]) -> None:
    _attribute(torch.autograd.Variable, "_execution_engine").queue_callback(callback)


def constant_when_compiled(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the second or two that importing Dynamo takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_transformed() -> bool:
    """Whether torch.func, forward-mode autograd or a tracer must see each operation."""
    try:
        proxy = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
        is_traced = proxy is not None or torch._C._get_tracing_state() is not None
        return is_traced or torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    except AttributeError as error:
        raise _missing(str(error.name)) from None


def let_vmap_view_bits() -> None:
    """torch 2.11 has no rule for `Tensor.view(dtype)` under `vmap`, which codecs need."""
    if _attribute(torch._C, "_dispatch_has_kernel_for_dispatch_key")("aten::view.dtype", "FuncTorchBatched"):
        return

    def view(info: object, dims: tuple[int, None], tensor: Tensor, dtype: torch.dtype) -> tuple[Tensor, int]:
        return tensor.movedim(dims[0], 0).view(dtype), 0

    torch.library.register_vmap(torch.ops.aten.view.dtype, view)
