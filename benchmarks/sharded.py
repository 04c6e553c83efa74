"""A model under FSDP2 in one process. Its collectives move nothing, which leaves the host's own time."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradtx.tensors.sharding import local

RANKS = 8


class _Model(nn.Module):
    def __init__(self, params: list[Tensor]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(param.detach().clone() for param in params)

    def forward(self) -> Tensor:
        return torch.stack([weight.sum() for weight in self.weights]).sum()


def model_over(params: list[Tensor], is_sharded: bool) -> tuple[list[Tensor], Callable[[], None]]:
    """Copies of `params` in a model, and a function that gives them gradients by a real backward pass."""
    model = _Model(params)
    if is_sharded:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
        fully_shard(model, mesh=init_device_mesh(params[0].device.type, (RANKS,)))

    def backward() -> None:
        model.zero_grad()
        model().backward()
        for param in model.parameters():
            local(param.grad).fill_(1.0)  # No other rank has sent its part.

    return list(model.parameters()), backward
