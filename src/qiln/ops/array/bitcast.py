"""Reading a number's bits as those of another dtype."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from qiln.ir import Builder, DType, Node, Operand, Type, require
from qiln.ops.array.elementwise import Elementwise


@dataclass(frozen=True)
class Bitcast(Elementwise):
    """A float's bits as an integer of its width, or the reverse.

    A derivative could not follow a value through it, so the front end emits none where one may.
    """

    name = "bitcast"

    def verify(self, node: Node) -> None:
        super().verify(node)
        (source,), result = node.operands, node.result
        kinds = "".join(sorted(source.dtype.kind + result.dtype.kind))
        require(kinds in ("fi", "fu"), "it goes between a float and an integer")
        require(source.dtype.itemsize == result.dtype.itemsize, "it keeps the width")

    def apply(self, dtype: DType, *values: Any) -> Any:
        return values[0].view(dtype)

    def is_linear(self, node: Node, linear: Any) -> bool:
        return False


def bitcast(builder: Builder, operand: Operand, dtype: DType) -> Operand:
    return builder.emit(Bitcast(), [operand], Type(dtype, operand.shape))
