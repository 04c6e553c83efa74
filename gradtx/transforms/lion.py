"""Lion. Chen et al. 2023, arXiv:2302.06675."""

import torch
from torch import Tensor

from gradtx.core import Entries, Hyperparameter, Output, Transform, each_tensor, factory, once, stage, within
from gradtx.transforms.adam import Betas
from gradtx.transforms.descending import descend
from gradtx.transforms.moments import average, sign


@factory
def scale_by_lion(betas: Betas = (0.9, 0.99), record_cosine: bool = False) -> Transform:
    """Replace the gradient by `sign(beta1 * m + (1 - beta1) * g)`, then move `m` toward `g` by `1 - beta2`.

    `record_cosine` reports `update_cos_sim`: the cosine, over the whole tree, between that mixture and its sign.
    Chen et al. 2023, arXiv:2302.06675.

    >>> tx, p = gx.scale_by_lion(), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([ 1., -1.])
    """

    def init(param: Tensor) -> Entries:
        return {"exp_avg": torch.zeros_like(param)}

    def mix(state: Entries, grad: Tensor, param: Tensor, *, betas: tuple[Tensor, Tensor]) -> tuple[Tensor, Entries]:
        mixture, momentum = (average(state["exp_avg"], grad, beta) for beta in betas)
        return mixture, {"exp_avg": momentum}

    # A rule of its own, so that an element gate has already zeroed what it measures.
    @each_tensor(totals={"mixture_l1": "sum", "mixture_norm": "norm", "sign_norm": "norm"})
    def measure(state: Entries, grad: Tensor, param: Tensor) -> Output:
        return Output(values={"mixture_l1": grad.abs(), "mixture_norm": grad, "sign_norm": grad.sign()})

    @once(metrics=["update_cos_sim"])
    def report(state: Entries, *, mixture_l1: Tensor, mixture_norm: Tensor, sign_norm: Tensor) -> Output:
        lengths = mixture_norm * sign_norm
        return Output(values={"update_cos_sim": mixture_l1 / torch.where(lengths == 0, 1.0, lengths)})

    def take_sign(state: Entries, grad: Tensor, param: Tensor) -> Output:
        return Output(sign(grad))

    rules = (mix, measure, report, take_sign) if record_cosine else (mix, take_sign)
    return stage("scale_by_lion", *rules, init=init, betas=within(betas, "[0, 1)", 2))


@factory
def lion(
    lr: Hyperparameter = 1e-4,
    betas: Betas = (0.9, 0.99),
    weight_decay: Hyperparameter = 0.0,
    record_cosine: bool = False,
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """Lion, as in OLMo: `p -= lr * (sign(beta1 * m + (1 - beta1) * g) + weight_decay * p)`.

    Chen et al. 2023, arXiv:2302.06675.

    >>> tx, p = gx.lion(0.1), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.1000,  0.1000])
    """
    return descend(scale_by_lion(betas, record_cosine), lr, weight_decay, True, maximize, state_dtype)
