"""Replaces every composite op with the simpler ops that it is made of.

    %c: f64[%n + %m] = concatenate<axis=0> %a, %b

becomes

    %0: f64[%n + %m] = empty
    %1: f64[%n + %m] = update %0[$0], %a
    %c: f64[%n + %m] = update %1[$0 + %n], %b

No pipeline goes without this pass, so it also runs `optimize/array/masked_stores.py`, which
`prange` relies on, and `optimize/memory/borrowing.py`.
"""

from __future__ import annotations

from collections.abc import Sequence

from qiln import ops
from qiln.ir import INT64, Const, Effect, Node, Operand, Program
from qiln.optimize.array import narrow_masked_stores
from qiln.optimize.core import Rewriter
from qiln.optimize.memory import borrow_homes


class _Lowering(Rewriter):
    changed = False

    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        results = node.op.lower(self.builder, node) if isinstance(node.op, ops.Composite) else None
        self.changed |= results is not None
        return results


class _Expansion(Rewriter):
    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        if isinstance(node.op, ops.MatMul):
            return [node.op.as_sum(self.builder, *node.operands)]
        return None


class _Resolution(Rewriter):
    def __init__(self, platform: str) -> None:
        super().__init__()
        self.platform = platform

    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        if isinstance(node.op, ops.Platform):
            return [Const(node.op.position(self.platform), INT64)]
        return None


class _Disowning(Rewriter):
    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        return (
            node.operands[: len(node.results)]
            if isinstance(node.op, ops.Transfer | ops.Release)
            else None
        )


def without_ownership(program: Program) -> Program:
    """Undo bufferization. Its ops change no value."""
    return _Disowning().program(program) if Effect.MEMORY in program.body.effects else program


def resolve_platform(program: Program, platform: str = ops.CPU) -> Program:
    """Keep only this platform's branch of each `platform_dependent`."""
    if not any(isinstance(node.op, ops.Platform) for node in program.body.walk()):
        return program
    return _Resolution(platform).program(program)


def expand_products(program: Program) -> Program:
    """Write the matrix products that `lower` leaves for BLAS as sums, for a NumPy that has none."""
    return _Expansion().program(program)


def lower(program: Program) -> Program:
    # A replacement may hold composite ops of its own.
    while any(isinstance(node.op, ops.Composite) for node in program.body.walk()):
        lowering = _Lowering()
        program = lowering.program(program)
        if not lowering.changed:
            break
    return borrow_homes(narrow_masked_stores(program))
