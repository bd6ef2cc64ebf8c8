"""Local rewrites that never change a result: constant folding, merged views, forwarded carries.

    %1: f64[%n - 1] = view %x[$0 + 1]
    %2: f64 = view %1[%i]

becomes

    %2: f64 = view %x[%i + 1]
"""

from __future__ import annotations

from collections.abc import Sequence
from types import UnionType

import numpy as np

from qiln import ops
from qiln.ir import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Const,
    Node,
    Operand,
    Program,
    Type,
    Var,
    compose,
    identity_index,
)
from qiln.optimize.core.load_copies import snapshot_loads
from qiln.optimize.core.rewriter import Rewriter


def simplify(program: Program) -> Program:
    return _Simplifier().program(snapshot_loads(program, ops.Copy()))


class _Simplifier(Rewriter):
    def visit(self, node: Node) -> None:
        if isinstance(op := node.op, ops.Loop | ops.Branch):
            forwarded = _forwarded(op.boundary(node))
            for var, value in forwarded.items():
                self.renaming.bind(var, self.renaming.operand(value))
            if forwarded:
                kept = [k for k, result in enumerate(node.results) if result not in forwarded]
                node = op.keep_results(node, kept)
        super().visit(node)

    def made_by(self, operand: Operand, kind: type | UnionType) -> Node | None:
        node = self.definitions.get(operand)
        hidden = node is None or isinstance(node.op, ops.Barrier)
        return node if node and not hidden and isinstance(node.op, kind) else None

    def filler(self, operand: Operand) -> Operand | None:
        """The scalar that fills an array."""
        node = self.made_by(operand, ops.Copy | ops.Constant)
        if node and isinstance(node.op, ops.Constant):
            return Const(node.op.data.item(), operand.dtype) if node.op.data.size == 1 else None
        return node.operands[0] if node and not node.operands[0].shape else None

    def filled(self, node: Node, value: Operand) -> Sequence[Operand]:
        if not node.result.shape:
            return [value]
        return self.keep(Node(ops.Copy(), [value], node.results, location=node.location))

    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        op, operands = node.op, node.operands
        if isinstance(op, ops.Elementwise):
            return self.elementwise(node, op)
        if isinstance(op, ops.View | ops.Reshape) and not isinstance(op, ops.Barrier):
            return self.alias(node)
        is_single = isinstance(op, ops.Reduce) and set(operands[0].shape) == {ONE}
        if is_single and (only := self.filler(operands[0])):
            return self.filled(node, only)
        if isinstance(op, ops.Reduce) and set(node.result.shape) == {ONE}:
            return self.filled(node, self.total(op.function, operands[0]))
        if isinstance(op, ops.SizeOf) and not node.result.shape:
            return [ops.size(self.builder, node.sizes[0])]
        if isinstance(op, ops.Check) and operands[0] == TRUE:
            return []
        if isinstance(op, ops.Update):
            base, value = operands
            if ops.is_whole(node.sizes, value.shape, base.shape) and self.filler(base):
                return self.filled(node, value)
            is_all = not value.shape and set(base.shape) == {ONE} and set(node.sizes) == {ZERO}
            if is_all and self.made_by(base, ops.Empty):
                return self.filled(node, value)
        return None

    def total(self, function: str, source: Operand) -> Operand:
        """Without axes of length 1, a dot product has the domain of its vectors' other kernels."""
        shape = tuple(size for size in source.shape if size != ONE) or (ONE,)
        axes = iter(identity_index(len(shape)))
        index = tuple(ZERO if size == ONE else next(axes) for size in source.shape)
        squeezed = ops.view(self.builder, source, index, shape)
        return ops.reduce(self.builder, function, squeezed, range(len(shape)))

    def elementwise(self, node: Node, op: ops.Elementwise) -> Sequence[Operand] | None:
        result, operands = node.result, node.operands
        values = [operand.value for operand in operands if isinstance(operand, Const)]
        if len(values) == len(operands) and not result.shape:
            with np.errstate(all="ignore"):
                return [Const(op.apply(result.dtype, *values), result.dtype)]
        scalars = [self.filler(operand) if operand.shape else operand for operand in operands]
        is_filling = isinstance(op, ops.Copy) and not operands[0].shape
        if result.shape and all(scalars) and not is_filling and not node.effects:
            one = node.replace(operands=scalars, results=[Var(Type(result.dtype))])
            return self.filled(node, self.again(one)[0])
        same: Operand | None = None
        if isinstance(op, ops.Copy) and not result.shape:
            same = operands[0]
        elif isinstance(op, ops.Select) and isinstance(operands[0], Const):
            same = operands[1 if operands[0].value else 2]
        elif isinstance(op, ops.Ufunc) and op.function in ("bitwise_and", "bitwise_or"):
            neutral = TRUE if op.function == "bitwise_and" else FALSE
            same = operands[operands[0] == neutral] if neutral in operands else None
        elif isinstance(op, ops.Ufunc):
            same = self.undone(op.function, operands)
        return [same] if same is not None and same.type == result.type else None

    def undone(self, function: str, operands: Sequence[Operand]) -> Operand | None:
        """The value that a ufunc gives back, since it reverses those that made its operands."""
        makers = [self.made_by(operand, ops.Ufunc) for operand in operands]
        names, (first, *_) = (function, *(maker and maker.op.name for maker in makers)), makers
        if first is None:
            return None
        if names in (("real", "complex"), ("imag", "complex"), ("negative", "negative")):
            return first.operands[function == "imag"]
        is_whole = (
            names == ("complex", "real", "imag") and len({m and m.operands for m in makers}) == 1
        )
        return first.operands[0] if is_whole else None

    def alias(self, node: Node) -> Sequence[Operand] | None:
        (source,), shape = node.operands, node.result.shape
        if (filler := self.filler(source)) is not None:
            return self.filled(node, filler)
        if isinstance(node.op, ops.Reshape):
            if inner := self.made_by(source, ops.Reshape):
                return self.again(node.replace(operands=inner.operands))
            return [source] if source.shape == shape else None
        part = self.made_by(source, ops.Ufunc)
        if part and not shape and part.op.name in ("real", "imag"):
            return [
                ops.ufunc(
                    self.builder, part.op.name, ops.view(self.builder, part.operands[0], node.sizes)
                )
            ]
        if inner := self.made_by(source, ops.View):
            op = node.op if node.op == inner.op else ops.View()
            index = compose(inner.sizes, node.sizes)
            return self.again(node.replace(op=op, operands=inner.operands, sizes=index))
        return [source] if ops.is_whole(node.sizes, shape, source.shape) else None

    def again(self, node: Node) -> Sequence[Operand]:
        return self.rewrite(node) or self.keep(node)


def _forwarded(edge: ops.Boundary) -> dict[Var, Operand]:
    """The carries that never change, and the results that all arms agree on, with their values."""
    found: dict[Var, Operand] = {}
    for initial, param, yielded, result in edge.carries:
        if yielded in (param, initial) and param not in edge.controls:
            found[param] = found[result] = initial
    # A lone arm, as in a checkpoint, may yield values of its own.
    for k, result in enumerate(edge.results) if len(edge.yields) > 1 else ():
        if len(values := set(edge.yielded(k))) == 1:
            found[result] = values.pop()
    return found
