"""Local rewrites that never change a result: constant folding, merged views, forwarded carries.

    %1: f64[%n - 1] = view %x[$0 + 1]
    %2: f64 = view %1[%i]

becomes

    %2: f64 = view %x[%i + 1]
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qiln import ops
from qiln.ir import FALSE, ONE, TRUE, Const, Node, Operand, Program, Region, Var, compose
from qiln.optimize.rewriter import Rewriter


def simplify(program: Program) -> Program:
    return _Simplifier().program(program)


class _Simplifier(Rewriter):
    def visit(self, node: Node) -> None:
        if isinstance(node.op, ops.Branch) and len(node.regions) > 1:
            node = self.forward_common_results(node)
        elif isinstance(node.op, ops.Loop):
            node = self.forward_constant_carries(node, node.op)
        super().visit(node)

    def forward_common_results(self, node: Node) -> Node:
        kept = []
        for k, result in enumerate(node.results):
            values = {region.results[k] for region in node.regions}
            if len(values) == 1:
                self.renaming.bind(result, self.renaming.operand(values.pop()))
            else:
                kept.append(k)
        return node if len(kept) == len(node.results) else keep_results(node, kept)

    def forward_constant_carries(self, node: Node, loop: ops.Loop) -> Node:
        (body,) = node.regions
        kept = []
        for k, (initial, param) in enumerate(zip(node.operands, body.params[1:], strict=True)):
            if body.results[k] in (param, initial) and (k or not loop.conditional):
                self.renaming.bind(param, self.renaming.operand(initial))
                self.renaming.bind(node.results[k], self.renaming.operand(initial))
            else:
                kept.append(k)
        return node if len(kept) == len(node.results) else keep_results(node, kept)

    def made_by(self, operand: Operand, kind: type) -> Node | None:
        node = self.definitions.get(operand)
        hidden = node is None or isinstance(node.op, ops.Barrier)
        return node if node and not hidden and isinstance(node.op, kind) else None

    def filler(self, operand: Operand) -> Operand | None:
        """The scalar that fills an array."""
        node = self.made_by(operand, ops.Copy)
        return node.operands[0] if node and not node.operands[0].shape else None

    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        op, operands = node.op, node.operands
        if isinstance(op, ops.Elementwise):
            return self.elementwise(node, op)
        if isinstance(op, ops.View | ops.Reshape) and not isinstance(op, ops.Barrier):
            return self.alias(node)
        if isinstance(op, ops.Reduce) and set(node.result.shape) == {ONE}:
            total = ops.reduce(
                self.builder, op.function, operands[0], range(len(operands[0].shape))
            )
            return self.keep(Node(ops.Copy(), [total], node.results, location=node.location))
        if isinstance(op, ops.SizeOf) and not node.result.shape:
            return [ops.size(self.builder, node.sizes[0])]
        if isinstance(op, ops.Check) and operands[0] == TRUE:
            return []
        if isinstance(op, ops.Update):
            base, value = operands
            if ops.is_whole(node.sizes, value.shape, base.shape) and self.filler(base):
                return self.keep(Node(ops.Copy(), [value], node.results, location=node.location))
        return None

    def elementwise(self, node: Node, op: ops.Elementwise) -> Sequence[Operand] | None:
        result, operands = node.result, node.operands
        values = [operand.value for operand in operands if isinstance(operand, Const)]
        if len(values) == len(operands) and not result.shape:
            with np.errstate(all="ignore"):
                return [Const(op.apply(result.dtype, *values), result.dtype)]
        same: Operand | None = None
        if isinstance(op, ops.Copy) and not result.shape:
            same = operands[0]
        elif isinstance(op, ops.Select) and isinstance(operands[0], Const):
            same = operands[1 if operands[0].value else 2]
        elif isinstance(op, ops.Ufunc) and op.function in ("bitwise_and", "bitwise_or"):
            neutral = TRUE if op.function == "bitwise_and" else FALSE
            same = operands[operands[0] == neutral] if neutral in operands else None
        return [same] if same is not None and same.type == result.type else None

    def alias(self, node: Node) -> Sequence[Operand] | None:
        (source,), shape = node.operands, node.result.shape
        if (filler := self.filler(source)) is not None:
            if not shape:
                return [filler]
            return self.keep(Node(ops.Copy(), [filler], node.results, location=node.location))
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


def keep_results(node: Node, kept: Sequence[int]) -> Node:
    """A loop or branch with only these of its results."""
    loop = isinstance(node.op, ops.Loop)
    regions = []
    for region in node.regions:
        params: list[Var] = (
            [region.params[0], *(region.params[k + 1] for k in kept)] if loop else []
        )
        regions.append(Region(params, region.nodes, [region.results[k] for k in kept]))
    return node.replace(
        operands=[node.operands[k] for k in kept] if loop else node.operands,
        results=[node.results[k] for k in kept],
        regions=regions,
    )
