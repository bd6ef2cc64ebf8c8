"""Passes on matrix products and on reductions along rows.

Each is imported only for a program that has what it works on.
"""

from __future__ import annotations

from qiln import ops
from qiln.ir import INT64, ONE, Program


def fold_products(program: Program) -> Program:
    reshaped: set[object] = set()
    for node in program.body.walk():
        if isinstance(node.op, ops.Reshape):
            reshaped.add(node.result)
        elif isinstance(node.op, ops.MatMul):
            *stack, m, n = node.result.shape
            if stack or m == n != 1 or node.operands[0] in reshaped:
                break
    else:
        return program
    from qiln.optimize.products.folding import folded

    return folded(program)


def share_matrix_passes(program: Program) -> Program:
    products = (node for node in program.body.walk() if isinstance(node.op, ops.MatMul))
    if not any(ONE in node.result.shape for node in products):
        return program
    from qiln.optimize.products.vectors import shared

    return shared(program)


def find_positions(program: Program) -> Program:
    found = (node for node in program.body.walk() if isinstance(node.op, ops.Reduce))
    if not any(node.result.dtype == INT64 for node in found):
        return program
    from qiln.optimize.products.positions import with_positions

    return with_positions(program)
