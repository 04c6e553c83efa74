"""Orders a step inside backward after the streams on which gradients arrive. FSDP2 has one of its own."""

import torch
from torch import Tensor

from gradtx.core import devices
from gradtx.tensors.sharding import is_dtensor, local
from gradtx.torch_internals import sparse_parts


class GradientStreams:
    """For one step."""

    def __init__(self) -> None:
        self._streams: dict[torch.Stream, None] = {}
        self._makers: dict[int, torch.Stream] = {}  # By the id of the parameter.

    def note_arrival(self, param: Tensor) -> None:
        if stream := devices.current_stream(param.device):
            self._streams[stream], self._makers[id(param)] = None, stream
        elif is_dtensor(param) and (stream := devices.current_stream(torch.device(param.device_mesh.device_type))):  # type: ignore[attr-defined]
            # The shard is offloaded. torch 2.11 calls the hook while its gradient is still on the way to the host.
            stream.record_event().synchronize()

    def join(self) -> None:
        for stream in self._streams:
            if (current := devices.current_stream(stream.device)) and current != stream:
                current.wait_stream(stream)

    def free_gradient(self, param: Tensor) -> None:
        """Otherwise the stream that made it could use its memory again while the step's kernels still read it."""
        maker = self._makers.pop(id(param), None)
        if maker and param.grad is not None and (current := devices.current_stream(param.device)) and current != maker:
            grad = local(param.grad)
            for part in sparse_parts(grad) if grad.is_sparse else [grad]:
                part.record_stream(current)
        param.grad = None
