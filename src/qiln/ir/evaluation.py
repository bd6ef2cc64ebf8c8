"""The reference interpreter, which runs each node by its op's NumPy rule."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from typing import Any

from qiln.ir.nodes import Node, Region
from qiln.ir.sizes import Shape, Size
from qiln.ir.values import Const, Var, is_object


class Evaluation:
    """The values computed so far, and the recursive functions that have been defined."""

    def __init__(self) -> None:
        self.values: dict[Var, Any] = {}
        self.functions: dict[int, Region] = {}

    def call(self, label: int, defines: Sequence[Region], arguments: Sequence[Any]) -> list[Any]:
        """Run a recursive function, which leaves its caller's values as they were."""
        self.functions.update((label, region) for region in defines)
        callee = copy(self)
        callee.values = dict(self.values)
        return callee.run(self.functions[label], arguments)

    def size(self, size: Size) -> int:
        return int(size.evaluate(lambda var: int(self.values[var])))

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(map(self.size, shape))

    def results(self, node: Node, operands: Sequence[Any]) -> Sequence[Any]:
        """Runs one node. A subclass may override this to watch or replace ops."""
        return node.op.evaluate(self, node, *operands)

    def run(self, region: Region, arguments: Sequence[Any]) -> list[Any]:
        values = self.values
        values.update(zip(region.params, arguments, strict=True))
        for node in region.nodes:
            operands = [o.value if isinstance(o, Const) else values[o] for o in node.operands]
            results = self.results(node, operands)
            for var, value in zip(node.results, results, strict=True):
                # A rule may give an array of rank 0 where the IR has a scalar.
                values[var] = value if var.shape or is_object(var) else var.dtype.type(value[()])
        return [o.value if isinstance(o, Const) else values[o] for o in region.results]
