"""Users' rules in the files of `tests/checkpoints`. Like the files, they must never change."""

import torch

import gradtx as gx


def with_factor():
    """For a square weight, `factor` has the weight's shape by chance."""

    def init(param):
        return {"factor": param.new_zeros(len(param), len(param)), "avg": torch.zeros_like(param)}

    def update(state, grad, param, *, decay):
        new = {"factor": state["factor"] + grad @ grad.T, "avg": decay * state["avg"] + grad}
        return new["avg"] / new["factor"].trace(), new

    return gx.per_tensor("with_factor", update, init, decay=gx.within(0.5, "[0, 1)"))


def factor_alone():
    def update(state, grad, param):
        return grad, {"gram": state["gram"] + grad @ grad.T}

    return gx.per_tensor("factor_alone", update, lambda param: {"gram": param.new_zeros(len(param), len(param))})


def running_sum(name):
    def update(state, grad, param):
        return state["total"] + grad, {"total": state["total"] + grad}

    return gx.per_tensor(name, update, lambda param: {"total": torch.zeros_like(param)})


def released_chains():
    narrow = gx.with_state_dtype(gx.chain(with_factor(), gx.trace(), factor_alone()), torch.bfloat16)
    return {
        "narrowed_factor": gx.chain(narrow, gx.scale_by_lr(0.01)),
        "stage_named_kahan": gx.chain(running_sum("kahan"), gx.sgd(0.01, 0.9)),
        "wrappers": gx.partition(
            {"square": gx.record_state(gx.lion(gx.schedules.cosine(0.01, 9)), ["exp_avg"])},
            default=gx.chain(gx.adamw(0.01, state_dtype=torch.bfloat16), gx.kahan()),
        ),
    }


def restored_chains():
    """Their state is stored otherwise than it was: wider, or with an entry more or less."""
    rounded = gx.chain(gx.adamw(0.01), gx.stochastic_round())
    return {
        "ademamix": gx.ademamix(0.01, state_dtype=torch.int8),
        "amsgrad": gx.adamw(0.01, amsgrad=True, state_dtype=torch.int8),
        "centered_int8": gx.rmsprop(1e-3, centered=True, momentum=0.5, state_dtype=torch.int8),
        "centered_bf16": gx.rmsprop(1e-3, centered=True, state_dtype=torch.bfloat16),
        "rounded_branches": gx.partition({"weight": rounded}, default=gx.chain(gx.sgd(0.01), gx.stochastic_round())),
        "soap": gx.partition({"weight": gx.soap(0.01, precondition_frequency=2)}, default=gx.sgd(0.01)),
    }
