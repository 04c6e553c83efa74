"""Starts LLaMA-Factory with a chain, since its config can name only its own optimizers.

python -m gradtx_adapters.llamafactory CHAIN TRAIN.yaml [key=value ...]

CHAIN is a YAML or JSON file, or the name of an optimizer. For several devices, put torchrun in the place of python.
"""

import sys
from typing import Any

from transformers import TrainerCallback

from gradtx_adapters.optim.callers import calling_trainer
from gradtx_adapters.transformers import attach

__all__: list[str] = []


class _Attaching(TrainerCallback):
    """LLaMA-Factory builds its trainer out of reach, but takes callbacks."""

    def __init__(self, chain: str) -> None:
        self.chain = chain

    def on_init_end(self, *_: Any, **__: Any) -> None:
        attach(calling_trainer(), self.chain)


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    from llamafactory.train.tuner import run_exp

    run_exp(callbacks=[_Attaching(sys.argv.pop(1))])  # It reads the rest of the command line itself.


if __name__ == "__main__":
    main()
