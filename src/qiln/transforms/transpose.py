"""Transposes a linear region, as `split` makes them.

In each region the known nodes come first, and then the linear ones in reverse, each adding to the
accumulators of its operands. A loop counts down. The accumulators of the outer values that a loop,
a branch or a function uses go in and come out with it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from qiln import ops
from qiln.ir import INDEX, Builder, Node, Operand, Region, Size, Var, is_inexact, variables_in
from qiln.transforms.accumulators import Accumulators


def transpose(
    builder: Builder, region: Region, cotangents: Sequence[Operand | None]
) -> list[Operand]:
    """The parameters' cotangents, from those of the results. It uses the region up."""
    transposition = _Transposition(builder)
    transposition.region(region, cotangents)
    return [transposition.dense(param) for param in region.params]


def _inexact(values: Iterable[Operand]) -> list[Operand]:
    return list(filter(is_inexact, values))


class _Function(NamedTuple):
    takes: ops.Carries
    gives: ops.Carries
    captured: list[Operand]


class _Transposition(Accumulators):
    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self.functions: dict[int, _Function] = {}
        self.loose: set[Operand] = set()
        """Parameters and results whose sizes come with them. A cast gives each its real type."""
        self.opened: dict[Operand, Operand] = {}

    def enter(self, variables: Sequence[Var]) -> None:
        self.linear.update(_inexact(variables))
        siblings = set(variables)
        self.loose.update(v for v in variables if not siblings.isdisjoint(variables_in(v.shape)))

    def finals(self, variables: Iterable[Operand]) -> list[Operand]:
        return [self.dense(self.opened.get(var, var)) for var in _inexact(variables)]

    def give(self, values: Iterable[Operand], cotangents: Iterable[Operand | None]) -> None:
        for value, cotangent in zip(values, cotangents, strict=True):
            if cotangent and value in self.linear:
                self.add(value, ops.cast(self.builder, cotangent, value.shape))

    def region(self, region: Region, cotangents: Sequence[Operand | None]) -> None:
        self.enter(region.params)
        linear = []
        for node in region.nodes:
            calls = bool(self.functions) and not ops.outer_calls(node).isdisjoint(self.functions)
            if not calls and self.linear.isdisjoint(node.uses):
                self.builder.keep(node)
                continue
            self.enter(node.results)
            if isinstance(node.op, ops.Cast) and node.operands[0] in self.loose:
                self.opened[node.operands[0]] = node.result
            elif isinstance(node.op, ops.Cast | ops.Reshape):
                self.aliases[node.result] = node
            else:
                linear.append(node)
        self.give(_inexact(region.results), cotangents)
        for node in reversed(linear):
            self.builder.location = node.location
            if any(self.opened.get(result, result) in self.totals for result in node.results):
                self.node(node)

    def node(self, node: Node) -> None:
        op = node.op
        if not isinstance(op, ops.ControlFlow):
            assert isinstance(op, ops.Linear)
            op.transpose(self, node, *self.finals(node.results))
            return
        used = {*_inexact(v for region in node.regions for v in region.uses if v in self.linear)}
        for label in ops.outer_calls(node).intersection(self.functions):
            used.update(self.functions[label].captured)
        roots = {root for root in map(self.root, used) if isinstance(root, Var)}
        captured: list[Operand] = [*sorted(roots, key=lambda var: var.key)]
        if isinstance(op, ops.Branch):
            self.branch(node, captured)
        elif isinstance(op, ops.Loop):
            self.loop(node, captured)
        elif isinstance(op, ops.Call):
            self.call(node, op.label, captured)

    def branch(self, node: Node, captured: list[Operand]) -> None:
        builder, cotangents = self.builder, [self.get(result) for result in node.results]
        before = {var: total for var in captured if (total := self.get(var))}
        blocks, totals = [], []
        for arm in node.regions:
            with builder.inside() as block, self.scope(before, carried=False):
                self.region(arm, cotangents)
                totals.append({var: self.get(var) for var in captured})
            blocks.append(block)
        changed = [v for v in captured if any(each[v] is not before.get(v) for each in totals)]
        arms = []
        for block, each in zip(blocks, totals, strict=True):
            with builder.inside(block):
                yields = [each[var] or ops.zeros(builder, *var.type) for var in changed]
            arms.append(block.region((), yields))
        results = [Var(var.type) for var in changed]
        builder.keep(node.replace(results=results, regions=arms))
        self.totals.update(zip(changed, results, strict=True))

    def body(self, node: Node, function: _Function, known: Var) -> Region:
        """A function's body, whose first parameter is `known`, or a loop's, with that counter."""
        builder, region, edge = self.builder, node.body, ops.boundary(node)
        variables = function.takes.variables()
        values, own = function.takes.unpack(variables), len(_inexact(region.results))
        totals = dict(zip(function.captured, values[own:], strict=True))
        with builder.inside() as block, self.scope(totals, carried=True):
            if edge.feeds_back:
                backwards = edge.extents[0] - 1 - Size.of(known)
                ops.define(builder, edge.counter, ops.size(builder, backwards))
            self.region(region, values[:own])
            finals = self.finals([*edge.params, *function.captured])
            return block.region([known, *variables], function.gives.pack(builder, finals))

    def run(
        self, node: Node, function: _Function, known: Sequence[Operand], *regions: Region
    ) -> None:
        builder, captured = self.builder, function.captured
        operands = function.takes.pack(builder, self.finals([*node.results, *captured]))
        results = function.gives.variables()
        builder.keep(node.replace(operands=[*known, *operands], results=results, regions=regions))
        values, own = function.gives.unpack(results), _inexact(node.operands)
        self.totals.update(zip(captured, values[len(own) :], strict=True))
        self.give(own, values[: len(own)])

    def loop(self, node: Node, captured: list[Operand]) -> None:
        params = node.body.params
        carries = ops.Carries(_inexact(params), params) + ops.Carries(captured)
        function = _Function(carries, carries, captured)
        # Iterations that read one element now add to it, so they are no longer independent.
        plain = ops.in_order(node)
        self.run(plain, function, (), self.body(node, function, Var(INDEX, "i")))

    def call(self, node: Node, label: int, captured: list[Operand]) -> None:
        """The first operand is the row of the call's residuals."""
        row = node.operands[0]
        if not node.regions:
            self.run(node, self.functions[label], [row])
            return
        body, totals = node.body, ops.Carries(captured)
        takes = ops.Carries(_inexact(node.results), node.results) + totals
        gives = ops.Carries(_inexact(body.params), body.params) + totals
        function = self.functions[label] = _Function(takes, gives, captured)
        self.run(node, function, [row], self.body(node, function, body.params[0]))
        del self.functions[label]
