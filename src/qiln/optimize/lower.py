"""Replaces every composite op with the simpler ops that it is made of.

    %c: f64[%n + %m] = concatenate<axis=0> %a, %b

becomes

    %0: f64[%n + %m] = empty
    %1: f64[%n + %m] = update %0[$0], %a
    %c: f64[%n + %m] = update %1[$0 + %n], %b

Every pipeline has this pass, so it also runs `array/masked_stores.py`, without which `prange` would
be wrong, and `memory/borrowing.py`. The other passes here each replace one kind of op.
"""

from __future__ import annotations

from collections.abc import Sequence

from qiln import ops
from qiln.ir import INT64, Builder, Const, Effect, Node, Operand, Program
from qiln.optimize.array import narrow_masked_stores
from qiln.optimize.core import apply_rule
from qiln.optimize.memory import borrow_shared_arrays


def lower(program: Program) -> Program:
    changed = True

    def rule(builder: Builder, node: Node) -> Sequence[Operand] | None:
        nonlocal changed
        if isinstance(node.op, ops.IsStructuralZero) and node.operands[0].dtype.kind == "f":
            return node.op.by_bits(builder, node.operands[0])
        results = node.op.lower(builder, node) if isinstance(node.op, ops.Composite) else None
        changed |= results is not None
        return results

    # A replacement may hold composite ops of its own, and a composite op may choose to stay.
    while changed and any(isinstance(node.op, ops.Composite) for node in program.body.walk()):
        changed = False
        program = apply_rule(program, rule)
    return borrow_shared_arrays(narrow_masked_stores(program))


def without_ownership(program: Program) -> Program:
    """Undo bufferization: `%b = clone %a` becomes `%a`, as do `share` and `own`. Releases go."""

    def rule(builder: Builder, node: Node) -> Sequence[Operand] | None:
        if isinstance(node.op, ops.Release):
            return []
        return node.operands if isinstance(node.op, ops.Transfer) else None

    return apply_rule(program, rule) if Effect.MEMORY in program.body.effects else program


def resolve_platform(program: Program, platform: str = ops.CPU) -> Program:
    """Keep only this platform's arm of each `platform_dependent`.

    `platform<names=('cuda', 'cpu'), ...>` becomes `i64(1)`, and the branch on it is then inlined.
    """

    def rule(builder: Builder, node: Node) -> Sequence[Operand] | None:
        op = node.op
        return [Const(op.position(platform), INT64)] if isinstance(op, ops.Platform) else None

    is_needed = any(isinstance(node.op, ops.Platform) for node in program.body.walk())
    return apply_rule(program, rule) if is_needed else program


def expand_products(program: Program) -> Program:
    """Write the matrix products that `lower` leaves for BLAS as sums, for a NumPy that has none."""

    def rule(builder: Builder, node: Node) -> Sequence[Operand] | None:
        op = node.op
        return [op.as_sum(builder, *node.operands)] if isinstance(op, ops.MatMul) else None

    return apply_rule(program, rule)
