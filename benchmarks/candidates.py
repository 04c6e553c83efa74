"""The optimizers that are timed. Each is built over parameters that all of them share, to save memory."""

import os
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

import gradtx as gx
from benchmarks.sharded import model_over
from benchmarks.streaming import streaming_step
from gradtx.tensors.staging import BUFFER_BYTES

LR = 3e-4
BASELINE, FULL_STACK, STREAM = "torch fused AdamW + clip", "gradtx full stack", "loop that only streams the bytes"
ADAFACTORS = "gradtx Adafactor", "transformers Adafactor"
HOSTS = "gradtx full stack, plain tensors", "gradtx full stack, FSDP2"
MUONS = "torch Muon", "gradtx Muon", "gradtx Muon, gram=True", "gradtx NorMuon"
SOAPS = "pytorch-optimizer SOAP", "gradtx SOAP", "HeavyBall SOAP"
LOW_BITS = (
    "gradtx clip + 8-bit AdamW, bf16 weights",
    "gradtx clip + 8-bit AdamW, bf16 weights, stochastic_round",
    "gradtx clip + 8-bit AdamW, float32 weights",
    "bitsandbytes AdamW8bit + clip, made for GPUs",
    "torchao AdamW8bit + clip, made for GPUs",
)
FOUR_BITS = tuple(name.replace("8-bit", "4-bit") for name in LOW_BITS[:3])
OFFLOADED = (
    "gradtx offloaded 8-bit AdamW",
    "gradtx offloaded 8-bit AdamW, stochastic_round",
    "gradtx offloaded 4-bit AdamW",
    "DeepSpeed CPUAdam, and ZeRO's copy to bf16",
)
SPARSE = "torch SparseAdam", "gradtx mask + AdamW", "gradtx clip + mask + AdamW", "gradtx mask + 8-bit AdamW"
PURE = (
    "torch foreach AdamW + clip",
    "gradtx fused pure call",
    "gradtx fused pure call, donating",
    "gradtx plain pure call",
    "gradtx with compile=False",
    "Optax AdamW + clip, under jit, not donating",
    "Optax AdamW + clip, under jit",
)
NO_COMPILER = "gradtx with no compiler"
# Each takes a minute to build.
SLOW_PEERS = (
    "torch.compile(AdamW.step) + clip",
    "HeavyBall AdamW + clip",
    "DeepSpeed CPUAdam, no clip",
    SOAPS[2],
    LOW_BITS[4],
    OFFLOADED[3],
)


class Candidate(NamedTuple):
    step: Callable[[], object]
    prepare: Callable[[], object]  # Makes fresh gradients, outside the timing.
    check: Callable[[], object] = lambda: None


def full_stack() -> gx.Transform:
    guards = gx.skip_on_spike(), gx.clip_by_global_norm(1.0), gx.mask_zero_grads()
    return gx.chain(gx.record("grad"), *guards, gx.adamw(LR))


def _fresh(params: list[Tensor], grads: list[Tensor]) -> Callable[[], None]:
    def prepare() -> None:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.to(param.dtype, copy=True)

    return prepare


def ours(tx: gx.Transform, dtype: torch.dtype = torch.float32, compile: bool = True) -> "Builder":
    def build(params: list[Tensor], grads: list[Tensor]) -> Candidate:
        if dtype != torch.float32:
            params = [param.detach().to(dtype).requires_grad_() for param in params]
        return _stepping(gx.Optimizer(params, tx, compile=compile), params[0].device, _fresh(params, grads))

    return build


def _offloaded(tx: gx.Transform) -> "Builder":
    """With bf16 weights. With no accelerator it is the host's part: the kernels, and the copy into a pinned buffer."""

    def build(params: list[Tensor], grads: list[Tensor]) -> Candidate:
        params = [param.detach().bfloat16().requires_grad_() for param in params]
        opt, buffer = gx.Optimizer(params, tx, compile=True, offload=True), torch.empty(BUFFER_BYTES // 2).bfloat16()
        pieces = [each for param in params if param.is_cpu for each in param.detach().view(-1).split(len(buffer))]

        def step() -> None:
            opt.step()
            for piece in pieces:
                buffer[: len(piece)].copy_(piece)

        return Candidate(step, _fresh(params, grads))

    return build


def _without_a_compiler(params: list[Tensor], grads: list[Tensor]) -> Candidate:
    optimizer = gx.Optimizer(params, _clipped(gx.adamw(LR)))
    with mock.patch.dict(os.environ, CXX="no-such-compiler"), warnings.catch_warnings(action="ignore"):
        optimizer.explain()  # The choice lasts.
    return _stepping(optimizer, params[0].device, _fresh(params, grads))


def _pure(tx: gx.Transform) -> "Builder":
    """With `apply_updates`."""

    def build(params: list[Tensor], grads: list[Tensor]) -> Candidate:
        weights, fresh = [param.detach() for param in params], list[Any]()
        carried: list[Any] = [weights, tx.init(weights)]

        def step() -> None:
            updates, carried[1] = tx(carried[1], fresh[0], carried[0])
            carried[0] = gx.apply_updates(carried[0], updates)

        return Candidate(step, lambda: fresh.append([grad.clone() for grad in grads]), fresh.clear)

    return build


def _in_a_model(is_sharded: bool) -> "Builder":
    def build(params: list[Tensor], grads: list[Tensor]) -> Candidate:
        own, backward = model_over(params, is_sharded)
        opt = gx.Optimizer(own, full_stack(), compile=True, replica_group=None if is_sharded else False)
        return _stepping(opt, params[0].device, backward)

    return build


def _stepping(opt: Any, device: torch.device, prepare: Callable[[], None]) -> Candidate:
    inputs = {"loss": torch.ones((), device=device)} if "loss" in opt.inputs else {}

    def check() -> None:
        if opt.metrics["skipped"]:
            raise RuntimeError("A skipped step was timed.")

    return Candidate(lambda: opt.step(None, **inputs), prepare, check)


def _clipped(tx: gx.Transform) -> gx.Transform:
    return gx.chain(gx.clip_by_global_norm(1.0), tx)


def peer(make: Callable[[list[Tensor]], Any], clip: bool = True, compile: bool = False) -> "Builder":
    def build(params: list[Tensor], grads: list[Tensor]) -> Candidate:
        opt = make(params)
        update = torch.compile(opt.step) if compile else opt.step

        def step() -> None:
            if clip:
                torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
            update()

        return Candidate(step, _fresh(params, grads))

    return build


def _optimi(params: list[Tensor]) -> Any:
    import optimi

    # Left to itself, it picks Triton wherever that is installed, even for CPU tensors.
    return optimi.StableAdamW(params, LR, triton=None if params[0].is_cuda else False)


def _heavyball(params: list[Tensor]) -> Any:
    import heavyball

    return heavyball.AdamW(params, LR, weight_decay=0.01)


def _heavyball_soap(params: list[Tensor]) -> Any:
    import heavyball

    return heavyball.SOAP(params, LR, betas=(0.95, 0.95), precondition_frequency=10, max_precond_dim=10_000)


def _soap(params: list[Tensor]) -> Any:
    import pytorch_optimizer

    return pytorch_optimizer.SOAP(params, LR)


def repeated(builder: "Builder", steps: int, *, renews_gradients: bool = False) -> "Builder":
    """Times several steps as one, so that periodic work counts."""

    def build(params: list[Tensor], grads: list[Tensor]) -> Candidate:
        one = builder(params, grads)
        calls = [one.prepare, one.step] if renews_gradients else [one.step]
        return one._replace(step=lambda: [call() for call in calls * steps])

    return build


def _ten_steps(builder: "Builder") -> "Builder":
    """A whole period, with one change of basis. HeavyBall consumes gradients, so each step gets new ones."""
    return repeated(builder, 10, renews_gradients=True)


def bitsandbytes_adamw(params: Sequence[Tensor]) -> Any:
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(params, LR)


def _torchao(params: list[Tensor]) -> Any:
    import torchao.optim

    return torchao.optim.AdamW8bit(params, LR)


def _on_some_rows(builder: "Builder", count: int = 256) -> "Builder":
    """Other rows on each step, as `Embedding(sparse=True)` gives them."""

    def build(params: list[Tensor], grads: list[Tensor]) -> Candidate:
        def prepare() -> None:
            for param, grad in zip(params, grads, strict=True):
                rows = torch.randint(len(param), (count,), device=param.device)
                param.grad = torch.sparse_coo_tensor(rows[None], grad[rows], param.shape, check_invariants=False)

        return builder(params, grads)._replace(prepare=prepare)

    return build


def _cpu_adam(params: list[Tensor]) -> Any:
    if params[0].is_cuda:
        raise ImportError("it steps only tensors on the CPU")
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    return DeepSpeedCPUAdam(params, LR, weight_decay=0.01)


def _zero_offload(params: list[Tensor], grads: list[Tensor]) -> Candidate:
    """The host's part of ZeRO's step, which casts the weights into a buffer before it uploads them."""
    opt, buffers = _cpu_adam(params), [torch.empty_like(param, dtype=torch.bfloat16) for param in params]

    def step() -> None:
        opt.step()
        for buffer, param in zip(buffers, params, strict=True):
            buffer.copy_(param.detach())

    return Candidate(step, _fresh(params, grads))


def _adafactor(params: list[Tensor]) -> Any:
    from transformers.optimization import Adafactor

    return Adafactor(params)


def _optax(params: list[Tensor], grads: list[Tensor], donate: bool = True) -> Candidate:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Or JAX takes most of the GPU's memory.
    import jax
    import optax

    if params[0].is_cuda and jax.default_backend() != "gpu":
        raise ImportError("this JAX has no GPU support")
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(LR))

    def to_jax(tensors: list[Tensor]) -> Any:
        return jax.block_until_ready([jax.numpy.array(tensor.detach().cpu().numpy()) for tensor in tensors])

    def update(weights: Any, state: Any, gradients: Any) -> Any:
        updates, state = tx.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state

    jitted, weights = jax.jit(update, donate_argnums=(0, 1) if donate else ()), to_jax(params)
    carried, fresh = [weights, tx.init(weights)], list[Any]()

    def step() -> None:
        carried[:] = jax.block_until_ready(jitted(*carried, fresh[0]))

    return Candidate(step, lambda: fresh.append(to_jax(grads)), fresh.clear)


def _stream(params: list[Tensor], grads: list[Tensor]) -> Candidate:
    flat = torch.cat([grad.flatten() for grad in grads])
    step, fresh = streaming_step(flat), []
    return Candidate(
        lambda: step(fresh[0]), lambda: fresh.append(torch.cat([grad.flatten() for grad in grads])), fresh.clear
    )


Builder = Callable[[list[Tensor], list[Tensor]], Candidate]

_INT8_ADAMW, _INT4_ADAMW = (gx.adamw(LR, state_dtype=each) for each in (torch.int8, torch.int4))  # type: ignore[attr-defined]
_MASKED_ADAMW = gx.chain(gx.mask_zero_grads(), gx.adamw(LR))
CANDIDATES: dict[str, Builder] = {
    BASELINE: peer(lambda params: torch.optim.AdamW(params, LR, fused=True)),
    FULL_STACK: ours(full_stack()),
    STREAM: _stream,
    "gradtx full stack, bf16 with Kahan": ours(full_stack(), torch.bfloat16),
    "gradtx clip + AdamW, fp16 with Kahan": ours(_clipped(gx.adamw(LR)), torch.float16),
    "gradtx clip + AdamW, bf16 weights and state": ours(
        _clipped(gx.adamw(LR, state_dtype=torch.bfloat16)), torch.bfloat16
    ),
    "gradtx clip + StableAdamW": ours(_clipped(gx.stable_adamw(LR))),
    "gradtx AdamW, no clip": ours(gx.adamw(LR)),
    ADAFACTORS[0]: ours(gx.adafactor()),
    HOSTS[0]: _in_a_model(is_sharded=False),
    HOSTS[1]: _in_a_model(is_sharded=True),
    "torch fused AdamW, no clip": peer(lambda params: torch.optim.AdamW(params, LR, fused=True), clip=False),
    PURE[1]: _pure(gx.fuse(_clipped(gx.adamw(LR)))),
    PURE[2]: _pure(gx.fuse(_clipped(gx.adamw(LR)), donate=True)),
    PURE[3]: _pure(_clipped(gx.adamw(LR))),
    PURE[4]: ours(_clipped(gx.adamw(LR)), compile=False),
    NO_COMPILER: _without_a_compiler,
    PURE[5]: partial(_optax, donate=False),
    PURE[0]: peer(lambda params: torch.optim.AdamW(params, LR, foreach=True)),
    "optimi StableAdamW + clip": peer(_optimi),
    PURE[6]: _optax,
    ADAFACTORS[1]: peer(_adafactor, clip=False),
    SLOW_PEERS[0]: peer(lambda params: torch.optim.AdamW(params, LR), compile=True),
    SLOW_PEERS[1]: peer(_heavyball),
    SLOW_PEERS[2]: peer(_cpu_adam, clip=False),
    LOW_BITS[0]: ours(_clipped(_INT8_ADAMW), torch.bfloat16),
    LOW_BITS[1]: ours(gx.chain(_clipped(_INT8_ADAMW), gx.stochastic_round()), torch.bfloat16),
    LOW_BITS[2]: ours(_clipped(_INT8_ADAMW)),
    LOW_BITS[3]: peer(bitsandbytes_adamw),
    LOW_BITS[4]: peer(_torchao),
    FOUR_BITS[0]: ours(_clipped(_INT4_ADAMW), torch.bfloat16),
    FOUR_BITS[1]: ours(gx.chain(_clipped(_INT4_ADAMW), gx.stochastic_round()), torch.bfloat16),
    FOUR_BITS[2]: ours(_clipped(_INT4_ADAMW)),
    OFFLOADED[0]: _offloaded(_INT8_ADAMW),
    OFFLOADED[1]: _offloaded(gx.chain(_INT8_ADAMW, gx.stochastic_round())),
    OFFLOADED[2]: _offloaded(_INT4_ADAMW),
    OFFLOADED[3]: _zero_offload,
    SPARSE[0]: _on_some_rows(peer(lambda params: torch.optim.SparseAdam(params, LR), clip=False)),
    SPARSE[1]: _on_some_rows(ours(_MASKED_ADAMW)),
    SPARSE[2]: _on_some_rows(ours(_clipped(_MASKED_ADAMW))),
    SPARSE[3]: _on_some_rows(ours(gx.chain(gx.mask_zero_grads(), _INT8_ADAMW))),
    MUONS[0]: peer(lambda params: torch.optim.Muon(params, LR), clip=False),
    MUONS[1]: ours(gx.muon(LR)),
    MUONS[2]: ours(gx.muon(LR, gram=True)),
    MUONS[3]: ours(gx.normuon(LR)),
    SOAPS[0]: _ten_steps(peer(_soap, clip=False)),
    SOAPS[1]: _ten_steps(ours(gx.soap(LR))),
    SOAPS[2]: _ten_steps(peer(_heavyball_soap, clip=False)),
}
