"""Local rewrites that never change a result.

It folds constants, merges equal nodes and views of views, computes on the one number that fills an
array, and forwards the carries that never change.

    %1: f64[%n - 1] = view %x[$0 + 1]
    %2: f64 = view %1[%i]                   ->      %2: f64 = view %x[%i + 1]

What becomes unused stays, for `dead_code.py` to remove.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import UnionType

import numpy as np

from qiln import ir, ops
from qiln.ir import FALSE, ONE, TRUE, ZERO, Const, Node, Operand, Program, Shape, Type, Var
from qiln.optimize.core.load_copies import snapshot_loads
from qiln.optimize.core.rewriter import Rewriter

_NEUTRAL = {"bitwise_and": TRUE, "bitwise_or": FALSE}


def simplify(program: Program) -> Program:
    return _Simplifier(bool(program.written)).program(snapshot_loads(program, ops.Copy()))


class _Simplifier(Rewriter):
    def __init__(self, writes_arguments: bool) -> None:
        super().__init__()
        self.writes_arguments = writes_arguments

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
        """The node that defines the operand, if it is of this kind. Nothing sees past a barrier."""
        node = self.definitions.get(operand)
        fits = node and isinstance(node.op, kind) and not isinstance(node.op, ops.Barrier)
        return node if fits else None

    def fill_value(self, operand: Operand) -> Operand | None:
        """The scalar that every element of an array equals, if that is known."""
        node = self.made_by(operand, ops.Copy | ops.Constant)
        if node and isinstance(node.op, ops.Constant):
            return Const(node.op.data.item(), operand.dtype) if node.op.data.size == 1 else None
        return node.operands[0] if node and not node.operands[0].shape else None

    def filled(self, node: Node, value: Operand) -> Sequence[Operand]:
        """The node's result with this scalar in every element."""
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
        if is_single and (only := self.fill_value(operands[0])):
            return self.filled(node, only)
        if isinstance(op, ops.Reduce) and set(node.result.shape) == {ONE}:
            return self.filled(node, self.squeezed_reduction(op.function, operands[0]))
        if isinstance(op, ops.Reduce) and all(operands[0].shape[k] == ONE for k in op.axes):
            return self.reduction_of_one(node, op)
        if isinstance(op, ops.SizeOf) and not node.result.shape:
            return [ops.size(self.builder, node.sizes[0])]
        if isinstance(op, ops.Check) and operands[0] == TRUE:
            return []
        if isinstance(op, ops.Update):
            base, value = operands
            if self.is_window_of(base, node.sizes, value):
                return [base]
            # An update of every element needs no base, if that has no memory worth reusing.
            if ops.is_whole(node.sizes, value.shape, base.shape) and self.fill_value(base):
                return self.filled(node, value)
            is_all = not value.shape and set(base.shape) == {ONE} and set(node.sizes) == {ZERO}
            if is_all and self.made_by(base, ops.Empty):
                return self.filled(node, value)
        return None

    def is_window_of(self, base: Operand, index: Shape, value: Operand) -> bool:
        """Whether the value is what the base holds there already, as after transposing `+=`."""
        if value.shape and (copy := self.made_by(value, ops.Copy)):
            value = copy.operands[0]
        view = self.made_by(value, ops.View) if value.shape else None
        return view is not None and (view.operands[0], view.sizes) == (base, index)

    def reduction_of_one(self, node: Node, op: ops.Reduce) -> Sequence[Operand] | None:
        """A sum of one term is elementwise, and so can be fused. Transposed dot products are."""
        (source,), shape = node.operands, node.result.shape
        if not shape or op.function not in ("add", "bitwise_and"):
            return None
        kept = iter(ir.identity_index(len(shape)))
        index = [ZERO if k in op.axes else next(kept) for k in range(len(source.shape))]
        view = Node(ops.View(), [source], [Var(node.result.type)], index, (), node.location)
        # Starting from the identity turns -0.0 into 0.0, as the sum does.
        operands = *self.simplified(view), ops.identity(op.function, source.dtype)
        start = node.replace(op=ops.Ufunc(op.function), operands=operands)
        return self.keep(start)

    def squeezed_reduction(self, function: str, source: Operand) -> Operand:
        """Reduce to a scalar over the axes whose length is not 1.

        A dot product then has the same domain as other kernels on its vectors, and can join them.
        """
        shape = tuple(size for size in source.shape if size != ONE) or (ONE,)
        axes = iter(ir.identity_index(len(shape)))
        index = tuple(ZERO if size == ONE else next(axes) for size in source.shape)
        squeezed = ops.view(self.builder, source, index, shape)
        return ops.reduce(self.builder, function, squeezed, range(len(shape)))

    def elementwise(self, node: Node, op: ops.Elementwise) -> Sequence[Operand] | None:
        result, operands = node.result, node.operands
        values = [operand.value for operand in operands if isinstance(operand, Const)]
        if len(values) == len(operands) and not result.shape:
            with np.errstate(all="ignore"):
                return [Const(op.apply(result.dtype, *values), result.dtype)]
        # On arrays that each hold one number, compute once and fill the result.
        scalars = [self.fill_value(operand) if operand.shape else operand for operand in operands]
        is_filling = isinstance(op, ops.Copy) and not operands[0].shape
        if result.shape and all(scalars) and not is_filling and not node.effects:
            one = node.replace(operands=scalars, results=[Var(Type(result.dtype))])
            return self.filled(node, self.simplified(one)[0])
        same = self.passed_through(node)
        if same is None or same.type != result.type:
            return None
        if result.shape and self.writes_arguments:
            # With a second name, an argument would be written in a copy, which an error loses.
            return self.keep(node.replace(op=ops.Copy(), operands=[same]))
        return [same]

    def passed_through(self, node: Node) -> Operand | None:
        """The earlier value that an elementwise op gives back unchanged, if there is one."""
        op, operands = node.op, node.operands
        if isinstance(op, ops.Copy) and not node.result.shape:
            return operands[0]
        if isinstance(op, ops.Select) and isinstance(operands[0], Const):
            return operands[1] if operands[0].value else operands[2]
        if not isinstance(op, ops.Ufunc):
            return None
        if (neutral := _NEUTRAL.get(op.function)) in operands:
            return operands[1] if operands[0] == neutral else operands[0]
        makers = [self.made_by(operand, ops.Ufunc) for operand in operands]
        match op.function, makers:
            case "negative", [Node(op=ops.Ufunc("negative"), operands=[x])]:
                return x
            case "real" | "imag", [Node(op=ops.Ufunc("complex"), operands=[real, imag])]:
                return real if op.function == "real" else imag
            case "complex", [Node(op=ops.Ufunc("real")) as a, Node(op=ops.Ufunc("imag")) as b]:
                return a.operands[0] if a.operands == b.operands else None
        return None

    def alias(self, node: Node) -> Sequence[Operand] | None:
        (source,), shape = node.operands, node.result.shape
        if (fill_value := self.fill_value(source)) is not None:
            return self.filled(node, fill_value)
        if isinstance(node.op, ops.Reshape):
            if inner := self.made_by(source, ops.Reshape):
                return self.simplified(node.replace(operands=inner.operands))
            return [source] if source.shape == shape else None
        part = self.made_by(source, ops.Ufunc)
        if part and not shape and part.op.name in ("real", "imag"):
            # Read the one complex element, and not a whole array of parts.
            element = ops.view(self.builder, part.operands[0], node.sizes)
            return [ops.ufunc(self.builder, part.op.name, element)]
        if inner := self.made_by(source, ops.View):
            # Two casts make a cast. Any other pair makes a view.
            op = node.op if node.op == inner.op else ops.View()
            index = ir.compose(inner.sizes, node.sizes)
            return self.simplified(node.replace(op=op, operands=inner.operands, sizes=index))
        return [source] if ops.is_whole(node.sizes, shape, source.shape) else None

    def simplified(self, node: Node) -> Sequence[Operand]:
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
