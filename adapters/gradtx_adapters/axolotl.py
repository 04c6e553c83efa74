"""A plug-in for axolotl, whose config can name only its own optimizers."""

from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

from gradtx_adapters.transformers import attach

__all__ = ["Plugin"]


class Arguments(BaseModel):
    gradtx: dict[str, Any] | None = None


class Plugin(BasePlugin):  # type: ignore[misc]
    """Passes what stands under the config's key `gradtx` to `gradtx_adapters.transformers.attach`."""

    def get_input_args(self) -> str:
        return f"{__name__}.{Arguments.__name__}"

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        if (cfg.gradtx or {}).get("tx") is None:
            raise ValueError("The gradtx plug-in needs a chain in the config, such as `gradtx: {tx: chain.yaml}`.")
        attach(trainer, **cfg.gradtx)
