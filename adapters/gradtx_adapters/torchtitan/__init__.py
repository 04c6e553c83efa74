"""A config of the optimizer for torchtitan's trainer."""

from gradtx_adapters.torchtitan.optim import Optim

__all__ = ["Optim"]
