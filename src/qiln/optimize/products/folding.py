"""Makes one large product of a stack of products that are summed.

The derivative of `stack @ matrix` with respect to the matrix is such a sum. The summed axes join
the inner one, and the stack of results never exists:

    %0: f64[%b, %m, %k] = view %x[$0, $2, $1]
    %1: f64[%b, %m, %n] = matmul %0, %y
    %2: f64[%m, %n] = reduce<function='add', axes=(0,)> %1

becomes

    %0: f64[%b*%k, %m] = reshape %x
    %1: f64[%m, %b*%k] = view %0[$1, $0]
    %3: f64[%b*%k, %n] = reshape %y
    %2: f64[%m, %n] = matmul %1, %3

Only the order of the sum changes. Nor is a strided window copied only to be flattened for a
product. What depends on strides is left to `native/runtime/products.py`,
and only reported here: a stack times one matrix, and a matrix times its own transpose.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from qiln import analysis, ir, ops
from qiln.ir import ZERO, Node, Operand, Program, Size, identity_index
from qiln.optimize.core import Rewriter, eliminate_dead_code


def folded(program: Program) -> Program:
    folding = _Folding(program)
    result = folding.program(program)
    if folding.has_folded:
        return eliminate_dead_code(result)
    return result if folding.remarks else program


def count_uses(program: Program) -> Counter[Operand]:
    """How often each value is an operand or is yielded."""
    uses = Counter(program.body.results)
    for node in program.body.walk():
        uses.update(node.operands)
        for region in node.regions:
            uses.update(region.results)
    return uses


class _Folding(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.uses, self.has_folded = count_uses(program), False
        self.definitions = analysis.definitions(program.body.walk())
        self.has_writes = ir.Effect.WRITES in program.body.effects
        """If so, no factor may be read later than it was, since Python may share its memory."""
        self.blocks: dict[Operand, ir.Block] = {}
        """Where each product is computed."""

    def window(self, array: Operand) -> tuple[Operand, ir.Shape]:
        """The array that this one is a view of, and the index into it."""
        node = self.definitions.get(array)
        if node and type(node.op) in (ops.View, ops.Cast):
            return node.operands[0], node.sizes
        return array, identity_index(len(array.shape))

    def is_symmetric(self, node: Node) -> bool:
        (left, index), (right, other) = map(self.window, node.operands)
        *batch, i, j = identity_index(len(node.result.shape))
        m, n = node.result.shape[-2:]
        return left is right and m == n != 1 and ir.compose(index, (*batch, j, i)) == other

    def report(self, node: Node) -> None:
        last = ir.axis(len(node.result.shape) - 3) if len(node.result.shape) > 2 else None
        if self.is_symmetric(node):
            self.remarks.append((node.location, "the product is symmetric, so half is computed"))
        elif last and last not in analysis.leaves_of(self.window(node.operands[1])[1]):
            remark = "the stack shares one matrix, so its rows make one large product"
            self.remarks.append((node.location, remark))

    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        op = node.op
        if isinstance(op, ops.MatMul):
            self.blocks[node.result] = self.builder.block
            self.report(node)
            if unflattened := self.unflattened(node, op):
                return [unflattened]
        if not isinstance(op, ops.Reduce) or op.function != "add":
            return None
        (stack,), rank = node.operands, len(node.operands[0].shape)
        if self.blocks.get(stack) is not self.builder.block or max(op.axes) >= rank - 2:
            return None
        product = self.definitions[stack]
        assert isinstance(product.op, ops.MatMul)
        if self.uses[self.originals[-1].operands[0]] > 1 or product.op.encodes or self.has_writes:
            return None
        left, right = product.operands
        pair = self.joined(left, op.axes, rank - 1), self.joined(right, op.axes, rank - 2)
        self.has_folded = True
        self.remarks.append((product.location, "a sum of products is one product with a long axis"))
        return [product.op.emit(self.builder, *pair)]

    def strided_stack(self, product: Node) -> Operand | None:
        """The window whose rows the left matrix is, if a copy has to bring them together."""
        left = product.operands[0]
        reshape = self.definitions.get(left)
        if len(left.shape) > 2 or not reshape or not isinstance(reshape.op, ops.Reshape):
            return None
        (stack,) = reshape.operands
        view, is_stack = self.definitions.get(stack), len(stack.shape) > 2
        if not is_stack or stack.shape[-1] != left.shape[1] or left.dtype.kind != "f":
            return None
        if not view or type(view.op) is not ops.View or analysis.keeps_order(view):
            return None
        has_rows = view.sizes[-1].coefficient(ir.axis(len(stack.shape) - 1)) == 1
        return stack if has_rows and not self.has_writes else None

    def unflattened(self, node: Node, op: ops.MatMul) -> Operand | None:
        """`tensordot` flattens a window, which the back end can multiply where it lies."""
        if not (stack := self.strided_stack(node)):
            return None
        right, index = node.operands[1], identity_index(len(stack.shape))
        shared = ops.view(self.builder, right, index[-2:], (*stack.shape[:-2], *right.shape))
        self.has_folded = True
        self.remarks.append((node.location, "the window's rows are multiplied without a copy"))
        return ops.reshape(self.builder, op.emit(self.builder, stack, shared), node.result.shape)

    def joined(self, factor: Operand, summed: Sequence[int], inner: int) -> Operand:
        """The factor with the `summed` axes joined to its `inner` one, without a copy if it can."""
        rank = len(factor.shape)
        kept, outer = [k for k in range(rank - 2) if k not in summed], 2 * rank - 3 - inner
        sizes, length = [factor.shape[k] for k in kept], factor.shape[outer]
        depth = ir.product(factor.shape[k] for k in (*summed, inner))
        rows = self.permuted(factor, [*kept, outer, *summed, inner])
        has_rows = analysis.keeps_order(rows)
        chosen = rows if has_rows else self.permuted(factor, [*kept, *summed, inner, outer])
        window = ops.view(self.builder, chosen.operands[0], chosen.sizes, chosen.result.shape)
        shape = (*sizes, length, depth) if has_rows else (*sizes, depth, length)
        matrices = ops.reshape(self.builder, window, shape)
        return (
            matrices if has_rows == (inner == rank - 1) else ops.transposed(self.builder, matrices)
        )

    def permuted(self, array: Operand, order: Sequence[int]) -> Node:
        """A view with these axes, which is not yet in the program."""
        source, index = self.window(array)
        moved = [Size.of(ir.axis(order.index(k))) for k in range(len(order))]
        moved = [ZERO if size == 1 else at for at, size in zip(moved, array.shape, strict=True)]
        result = ir.Var(ir.Type(array.dtype, tuple(array.shape[k] for k in order)))
        return Node(ops.View(), [source], [result], ir.compose(index, moved))
