"""Passes on matrix products and on reductions along rows.

Each is imported only for a program that has what it works on.
"""

from __future__ import annotations

from qiln import ops
from qiln.ir import INT64, ONE, Program


def _result_shapes(program: Program) -> list[tuple[object, ...]]:
    return [node.result.shape for node in program.body.walk() if isinstance(node.op, ops.MatMul)]


def fold_products(program: Program) -> Program:
    if not any(len(shape) > 2 or shape[0] == shape[1] != 1 for shape in _result_shapes(program)):
        return program
    from qiln.optimize.products.folding import folded

    return folded(program)


def share_matrix_passes(program: Program) -> Program:
    if not any(ONE in shape for shape in _result_shapes(program)):
        return program
    from qiln.optimize.products.vectors import shared

    return shared(program)


def find_positions(program: Program) -> Program:
    found = (node for node in program.body.walk() if isinstance(node.op, ops.Reduce))
    if not any(node.result.dtype == INT64 for node in found):
        return program
    from qiln.optimize.products.positions import with_positions

    return with_positions(program)
