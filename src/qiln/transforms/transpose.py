"""Transposes a linear region, as `split` makes them.

    %c: f64 = cos %x                    %c: f64 = cos %x
    %0: f64 = multiply %dx, %c    ->    %0: f64 = multiply %cotangent, %c
    %dy: f64 = add %0, %dx              %1: f64 = add %cotangent, %0

In each region the known nodes come first, and then the linear ones in reverse, each adding to the
accumulators of its operands. A loop counts down. A loop, a branch or a function *captures* the
outer linear values that it uses, and passes their accumulators in and out.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from qiln import ops
from qiln.analysis import by_age, calls_any
from qiln.ir import INDEX, Builder, Node, Operand, Region, Size, Var, is_inexact, variables_in
from qiln.transforms.accumulators import Accumulators


def transpose(
    builder: Builder, region: Region, cotangents: Sequence[Operand | None]
) -> list[Operand]:
    """The parameters' cotangents, from the results'. It reuses the region's variables."""
    transposition = _Transposition(builder)
    transposition.region(region, cotangents)
    return [transposition.dense(param) for param in region.params]


def _inexact(values: Iterable[Operand]) -> list[Operand]:
    return list(filter(is_inexact, values))


class _Function(NamedTuple):
    """The signature of a transposed body: cotangents, then the totals of what it captures."""

    takes: ops.Carries
    gives: ops.Carries
    captured: list[Operand]


class _Transposition(Accumulators):
    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self.functions: dict[int, _Function] = {}
        self.resizable: set[Operand] = set()
        """The parameters and results whose sizes are passed along with them."""
        self.casts: dict[Operand, Operand] = {}
        """For each of those, its cast to the real shape, which holds the total."""

    def mark_linear(self, variables: Sequence[Var]) -> None:
        self.linear.update(_inexact(variables))
        siblings = set(variables)
        self.resizable.update(
            v for v in variables if not siblings.isdisjoint(variables_in(v.shape))
        )

    def totals_of(self, variables: Iterable[Operand]) -> list[Operand]:
        return [self.dense(self.casts.get(var, var)) for var in _inexact(variables)]

    def add_all(self, values: Iterable[Operand], cotangents: Iterable[Operand | None]) -> None:
        for value, cotangent in zip(values, cotangents, strict=True):
            if cotangent and value in self.linear:
                self.add(value, ops.cast(self.builder, cotangent, value.shape))

    def region(self, region: Region, cotangents: Sequence[Operand | None]) -> None:
        self.mark_linear(region.params)
        linear = []
        for node in region.nodes:
            if not calls_any(node, self.functions) and self.linear.isdisjoint(node.uses):
                self.builder.keep(node)
                continue
            self.mark_linear(node.results)
            if isinstance(node.op, ops.Cast) and node.operands[0] in self.resizable:
                self.casts[node.operands[0]] = node.result
            elif isinstance(node.op, ops.Cast | ops.Reshape):
                self.aliases[node.result] = node
            else:
                linear.append(node)
        self.add_all(_inexact(region.results), cotangents)
        for node in reversed(linear):
            self.builder.location = node.location
            # A node whose results have no cotangent adds nothing.
            if any(self.casts.get(result, result) in self.totals for result in node.results):
                self.node(node)

    def node(self, node: Node) -> None:
        op = node.op
        if not isinstance(op, ops.ControlFlow):
            assert isinstance(op, ops.Linear)
            op.transpose(self, node, *self.totals_of(node.results))
            return
        used = self.linear & {var for region in node.regions for var in region.uses}
        for label in ops.outer_calls(node).intersection(self.functions):
            used.update(self.functions[label].captured)
        roots = {root for root in map(self.root, used) if isinstance(root, Var)}
        captured: list[Operand] = [*by_age(roots)]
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
        # The branch yields only the totals that some arm has changed, so the arms end only now.
        changed = [v for v in captured if any(each[v] is not before.get(v) for each in totals)]
        arms = []
        for block, each in zip(blocks, totals, strict=True):
            with builder.inside(block):
                yields = [each[var] or ops.zeros(builder, *var.type) for var in changed]
            arms.append(block.region((), yields))
        results = [Var(var.type) for var in changed]
        builder.keep(node.replace(results=results, regions=arms))
        self.totals.update(zip(changed, results, strict=True))

    def body(self, node: Node, function: _Function, first: Var) -> Region:
        """Transpose the node's region. `first` is a loop's new counter, or a function's row."""
        builder, region, edge = self.builder, node.body, ops.boundary(node)
        variables = function.takes.variables()
        values, own = function.takes.unpack(variables), len(_inexact(region.results))
        totals = dict(zip(function.captured, values[own:], strict=True))
        with builder.inside() as block, self.scope(totals, carried=True):
            if edge.feeds_back:
                backwards = edge.extents[0] - 1 - Size.of(first)
                ops.define(builder, edge.counter, ops.size(builder, backwards))
            self.region(region, values[:own])
            totals_of = self.totals_of([*edge.params, *function.captured])
            return block.region([first, *variables], function.gives.pack(builder, totals_of))

    def emit_call(
        self, node: Node, function: _Function, known: Sequence[Operand], *regions: Region
    ) -> None:
        """Emit the transposed loop or call, and add what it gives to the totals of its operands."""
        builder, captured = self.builder, function.captured
        operands = function.takes.pack(builder, self.totals_of([*node.results, *captured]))
        results = function.gives.variables()
        builder.keep(node.replace(operands=[*known, *operands], results=results, regions=regions))
        values, own = function.gives.unpack(results), _inexact(node.operands)
        self.totals.update(zip(captured, values[len(own) :], strict=True))
        self.add_all(own, values[: len(own)])

    def loop(self, node: Node, captured: list[Operand]) -> None:
        params = ops.boundary(node).params
        carries = ops.Carries(_inexact(params), params) + ops.Carries(captured)
        function = _Function(carries, carries, captured)
        # Iterations that read one element now add to it, so they are no longer independent.
        plain = ops.in_order(node)
        self.emit_call(plain, function, (), self.body(node, function, Var(INDEX, "i")))

    def call(self, node: Node, label: int, captured: list[Operand]) -> None:
        # `split` passes the row of the call's residuals first. It is not linear, so it stays.
        row, *_ = node.operands
        if isinstance(node.op, ops.Recur):
            self.emit_call(node, self.functions[label], [row])
            return
        params, totals = ops.boundary(node).params, ops.Carries(captured)
        takes = ops.Carries(_inexact(node.results), node.results) + totals
        gives = ops.Carries(_inexact(params), params) + totals
        function = self.functions[label] = _Function(takes, gives, captured)
        self.emit_call(node, function, [row], self.body(node, function, params[0]))
        del self.functions[label]
