"""Unscaling for `GradScaler`, as a stage in front of the chain.

A scaler normally drops an overflowed step without telling the optimizer, and the loss that was observed for it
would then count toward the next one. To decide that, it also waits for the device. So an optimizer unscales for itself
if its chain takes inputs, or its parameters are on an accelerator.
"""

from torch import Tensor

from gradtx.core import Entries, Output, Transform, once, stage


def unscale() -> Transform:
    @once(gate="skip")
    def guard(state: Entries, *, found_inf: Tensor) -> Output:
        return Output(open=found_inf == 0)

    def divide(state: Entries, grad: Tensor, param: Tensor, *, grad_scale: Tensor) -> Output:
        return Output(grad * (1 / grad_scale))

    return stage("unscale", guard, divide)
