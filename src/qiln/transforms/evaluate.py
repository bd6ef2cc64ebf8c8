"""Runs a program on NumPy, node by node. This is the reference for every other back end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from qiln.ir import Const, Program, Region, Shape, Size, Var


class _Evaluation:
    def __init__(self) -> None:
        self.values: dict[Var, Any] = {}

    def size(self, size: Size) -> int:
        return int(size.evaluate(lambda var: int(self.values[var])))

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(map(self.size, shape))

    def run(self, region: Region, arguments: Sequence[Any]) -> list[Any]:
        values = self.values
        values.update(zip(region.params, arguments, strict=True))
        for node in region.nodes:
            operands = [o.value if isinstance(o, Const) else values[o] for o in node.operands]
            results = node.op.evaluate(self, node, *operands)
            for var, value in zip(node.results, results, strict=True):
                values[var] = value if var.shape else var.dtype.type(value[()])
        return [o.value if isinstance(o, Const) else values[o] for o in region.results]


def evaluate_flat(program: Program, arguments: Sequence[Any]) -> list[Any]:
    """What the body yields for these parameters, which have the right dtypes and ranks."""
    evaluation = _Evaluation()
    for param, argument in zip(program.body.params, arguments, strict=True):
        for size, length in zip(param.shape, np.shape(argument), strict=True):
            if isinstance(size.atom, Var) and size.atom in program.sizes:
                evaluation.values.setdefault(size.atom, np.int64(length))
            if (expected := evaluation.size(size)) != length:
                raise ValueError(
                    f"argument {param.name} has shape {np.shape(argument)}, but the program needs "
                    f"size {expected} where that has size {length}"
                )
    with np.errstate(all="ignore"):
        return evaluation.run(program.body, arguments)
