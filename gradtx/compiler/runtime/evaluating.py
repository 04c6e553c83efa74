"""Runs a kernel's body as torch operations."""

import math

import torch
from torch import Tensor

from gradtx.compiler.ir.nodes import Bitcast, BlockMax, Cast, Constant, Elementwise, Index, Node
from gradtx.compiler.ir.operations import OPERATIONS
from gradtx.compiler.planning.bodies import Body
from gradtx.core.blocks import block_max, per_element


def evaluate(body: Body, loaded: dict[Node, Tensor], device: torch.device, shape: list[int]) -> dict[Node, Tensor]:
    values = dict(loaded)
    for node, args in body.computed:
        given = [values[arg] for arg in args]
        if isinstance(node, Constant):
            wide = torch.float64 if node.dtype.is_floating_point else node.dtype
            values[node] = torch.full((), node.value, dtype=wide, device=device).to(node.dtype)
        elif isinstance(node, Index):
            (block, offset, stride), count = node.part, math.prod(shape)
            values[node] = (torch.arange(count, device=device).view(shape) + block * count) * stride + offset
        elif isinstance(node, BlockMax):
            elements = given[0].expand(shape)
            values[node] = per_element(block_max(elements), elements)
        elif isinstance(node, Cast | Bitcast):
            values[node] = (
                given[0].to(node.dtype, copy=True) if isinstance(node, Cast) else given[0].clone().view(node.dtype)
            )
        else:
            assert isinstance(node, Elementwise)
            values[node] = OPERATIONS[node.op].torch(*given)
    return values
