"""How C++ spells a node's type and value: as one number in a scalar kernel, and as a vector in a tile kernel."""

import math
from collections.abc import Container

import torch

from gradtx.compiler.ir.nodes import BYTE_FORMATS, Bitcast, Cast, Constant, Elementwise, Node
from gradtx.compiler.ir.operations import OPERATIONS, Op, filled

MEMORY = {torch.float32: "float", torch.float64: "double", torch.float16: "f16", torch.bool: "bool"}
MEMORY |= {torch.int64: "i64", torch.int32: "int", torch.int16: "short", torch.bfloat16: "short"}
MEMORY |= dict.fromkeys((torch.int8, *BYTE_FORMATS), "signed char")
_VECTORS = {torch.float32: "floats", torch.float64: "doubles", torch.float16: "halves", torch.int64: "longs"}
_NARROW_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16"}


class Numbers:
    """Gives each value a variable. A constant has none, but is printed where it is used."""

    def __init__(self) -> None:
        self._names: dict[Node, str] = {}

    def type(self, dtype: torch.dtype) -> str:
        return MEMORY[dtype]

    def name(self, node: Node) -> str:
        if isinstance(node, Constant):
            return self.literal(node.value, node.dtype)
        return self._names.setdefault(node, f"v{len(self._names)}")

    def literal(self, value: float, dtype: torch.dtype) -> str:
        if not dtype.is_floating_point:
            return f"i64({int(value) % 2**64}ULL)" if dtype == torch.int64 else f"({MEMORY[dtype]}){int(value)}"
        suffix = "f" * (dtype == torch.float32)
        if math.isnan(value):
            return f'__builtin_nan{suffix}("")'
        size = f"{float(abs(value))!r}{suffix}" if math.isfinite(value) else f"__builtin_inf{suffix}()"
        return f"(-{size})" if math.copysign(1, value) < 0 else size

    def define(self, node: Node, expression: str) -> str:
        return f"const {self.type(node.dtype)} {self.name(node)} = {expression};"

    def expression(self, node: Node, args: tuple[Node, ...]) -> str:
        if isinstance(node, Bitcast):
            return self._bitcast(args[0], node.dtype)
        if isinstance(node, Cast) and node.dtype in _NARROW_NAMES:
            return f"to_{_NARROW_NAMES[node.dtype]}({self.name(args[0])})"
        if isinstance(node, Cast) and args[0].dtype in _NARROW_NAMES:
            return f"from_{_NARROW_NAMES[args[0].dtype]}({self.name(args[0])})"
        if isinstance(node, Cast):
            return self._cast(args[0], node.dtype)
        assert isinstance(node, Elementwise)
        names = [self.name(arg) if node.op is Op.WHERE else self._whole(arg) for arg in args]
        count = args[-1].value if isinstance(args[-1], Constant) else None
        return filled(OPERATIONS[node.op].cpp, names, node.dtype, count)

    def _whole(self, node: Node) -> str:
        """As an operand of arithmetic."""
        return self.name(node)

    def _bitcast(self, node: Node, dtype: torch.dtype) -> str:
        return f"bits<{self.type(dtype)}>({self.name(node)})"

    def _cast(self, node: Node, dtype: torch.dtype) -> str:
        return self.name(node)


class Vectors(Numbers):
    """Values of up to 32 bits share the type `ints`. Above a narrower one, a lane's bits may be anything."""

    def __init__(self, computed: Container[Node]) -> None:
        super().__init__()
        self._computed = computed

    def type(self, dtype: torch.dtype) -> str:
        return _VECTORS.get(dtype, "ints")

    def literal(self, value: float, dtype: torch.dtype) -> str:
        if self.type(dtype) != "ints":
            return f"splat({super().literal(value, dtype)})"
        number = -int(value) if dtype == torch.bool else int(value)
        return f"splat({number if number != -(2**31) else '~0x7FFFFFFF'})"

    def spread(self, number: str, dtype: torch.dtype) -> str:
        return f"splat(-bool({number}))" if dtype == torch.bool else f"splat({number})"

    def _whole(self, node: Node) -> str:
        # Loads and constants come with their sign extended.
        if node.dtype in (torch.int8, torch.int16) and node in self._computed:
            return f"extended<{8 * node.dtype.itemsize}>({self.name(node)})"
        return self.name(node)

    def _bitcast(self, node: Node, dtype: torch.dtype) -> str:
        if torch.float16 in (node.dtype, dtype):
            return f"to_{self.type(dtype)}({self.name(node)})"
        return super()._bitcast(node, dtype)

    def _cast(self, node: Node, dtype: torch.dtype) -> str:
        value = f"({self.name(node)} & 1)" if node.dtype == torch.bool else self._whole(node)
        return value if self.type(node.dtype) == self.type(dtype) else f"to_{self.type(dtype)}({value})"
