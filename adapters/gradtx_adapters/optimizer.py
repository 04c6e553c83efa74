"""`Optimizer` under the path by which stored configs may name it."""

from gradtx_adapters.optim.optimizer import Optimizer

__all__ = ["Optimizer"]
