"""Writes the classical ops that have no form in MLIR with ones that do, with the same results.

    %j: i64 = check_index<axis=0> [%n] %i

becomes

    %0: bool = less %i, %n
    %1: i64 = negative %n
    %2: bool = greater_equal %i, %1
    %3: bool = bitwise_and %0, %2
    check<failure=IndexError(...)> [%n] %3, %i
    %4: i64 = add %i, %n
    %5: bool = less %i, i64(0)
    %j: i64 = select %5, %4, %i
"""

from __future__ import annotations

from collections.abc import Sequence

from qiln import ir, ops
from qiln.exporters.mlir.array_ops import as_slice, can_reduce
from qiln.ir import INT64, Builder, Failure, Node, Operand, Program, Size, identity_index
from qiln.ops import Term
from qiln.optimize.core import Rewriter

_RAISED = Failure(Exception, "the function raised an exception that holds run-time values")


def legalize(program: Program) -> Program:
    # A replacement may need replacing in turn.
    while True:
        legalizer = _Legalizer()
        program = legalizer.program(program)
        if not legalizer.changed:
            return program


class _Legalizer(Rewriter):
    changed = False

    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        results = _replacement(self.builder, node)
        self.changed |= results is not None
        return results


def _replacement(builder: Builder, node: Node) -> Sequence[Operand] | None:
    operands = node.operands
    match op := node.op:
        case ops.CheckIndex():
            index = Term(builder, operands[0])
            length = index.size(node.sizes[0])
            inside = index.less(length).bitwise_and(index.greater_equal(-length))
            ops.check(builder, inside.operand, op.failure, operands, node.sizes)
            return [op.unchecked(builder, node)]
        case ops.Host("raise") if not node.results:
            ops.check(builder, ir.FALSE, _RAISED)
            return []
        case ops.Checked():
            left, right = (Term(builder, operand) for operand in operands)
            return [_checked(op.function, left, right, op.failure, operands)]
        case ops.Update() if operands[1].shape:
            # MLIR writes a window only as a forward slice. Any other goes element by element.
            if as_slice(node.sizes, operands[1].shape, operands[0].shape):
                return None
            return ops.Scatter().lower(builder, node)
        case ops.Resize():
            return [op.by_copying(builder, operands[0], node.result.shape, axis=0)]
        case ops.Reduce() if not can_reduce(op.function, node.result.dtype):
            return [_reduce_in_loops(builder, node, op)]
        case ops.Ufunc("bitwise_count"):
            # Products of Pauli words need this one, so an export cannot refuse it.
            count = bit_count(Term(builder, operands[0]).absolute())
            return [count.astype(node.result.dtype).operand]
        case ops.MatMul():
            if node.result.dtype != ir.BOOL and op.sparse is None:
                return None
            return [op.as_sum(builder, *operands)]
        case ops.Composite():
            return op.lower(builder, node)
    return None


def bit_count(value: Term) -> Term:
    """The sum of the bits, which are laid out along a new last axis."""
    rank, shape = len(value.shape), (*value.shape, Size.of(8 * value.dtype.itemsize))
    places = value.size(identity_index(rank + 1)[-1], shape)
    return value.astype(INT64).repeated([rank], shape).right_shift(places).bitwise_and(1).sum(rank)


def _checked(
    function: str, a: Term, b: Term, failure: Failure, shown: Sequence[Operand]
) -> Operand:
    """Arithmetic on Python's ints, and a check that the wrapped result is the true one."""

    def times_base(_: Size, total: Operand) -> list[Operand]:
        return [_checked("multiply", a.of(total), a, failure, shown)]

    if function == "power":
        # Past 64 factors, only the exponent's parity matters to a power that fits.
        count = ir.size_of(b.minimum(64 + b.bitwise_and(1)).operand)
        return ops.for_range(a.builder, count, [ir.Const(1, INT64)], times_base)[0]
    result = a.apply(function, a, b)
    if function == "add":
        fits = result.less(a).equal(b.less(0))
    elif function == "subtract":
        fits = result.greater(a).equal(b.less(0))
    elif function == "left_shift":
        fits = result.right_shift(b).equal(a)
    else:
        # A product fits if dividing undoes it. For -1 that division could itself overflow.
        undone = result.floor_divide(a).equal(b).bitwise_or(a.equal(0))
        fits = a.equal(-1).where(b.not_equal(ir.INT64_MIN), undone)
    ops.check(a.builder, fits.operand, failure, shown)
    return result.operand


def _reduce_in_loops(builder: Builder, node: Node, op: ops.Reduce) -> Operand:
    (source,), (dtype, shape) = node.operands, node.result.type

    def step(position: ir.Shape, total: Operand) -> list[Operand]:
        reduced, kept = iter(position), iter(identity_index(len(shape)))
        index = tuple(next(reduced if k in op.axes else kept) for k in range(len(source.shape)))
        return [ops.ufunc(builder, op.function, total, ops.view(builder, source, index, shape))]

    start = ops.full(builder, ops.identity(op.function, dtype), shape)
    return ops.for_each(builder, tuple(source.shape[k] for k in sorted(op.axes)), [start], step)[0]
