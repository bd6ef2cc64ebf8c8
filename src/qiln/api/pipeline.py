"""The passes between a traced program and the native back end."""

from __future__ import annotations

from collections.abc import Callable

from qiln import native, ops
from qiln.ir import Program
from qiln.optimize import (
    bufferize,
    eliminate_dead_code,
    expand_products,
    fuse,
    join_shifted_sums,
    lower,
    resolve_platform,
    simplify,
)


def _lower(program: Program) -> Program:
    program = lower(program)
    products = (node for node in program.body.walk() if isinstance(node.op, ops.MatMul))
    has_blas = all(native.blas(node.result.dtype) for node in products)
    return program if has_blas else expand_products(program)


PASSES: tuple[Callable[[Program], Program], ...] = (
    resolve_platform,
    simplify,
    eliminate_dead_code,
    _lower,
    simplify,
    eliminate_dead_code,
    join_shifted_sums,
    fuse,
    eliminate_dead_code,
    bufferize,
)


def optimize(program: Program) -> Program:
    for step in PASSES:
        program = step(program)
    return program
