"""Forward mode: each node is followed by the nodes that compute its tangents.

    %y: f64 = sin %x            %y: f64 = sin %x
                        ->      %c: f64 = cos %x
                                %dy: f64 = multiply %dx, %c

Every value keeps its variable. It gets a tangent only if it depends on a seed and an output depends
on it, so an op with no derivative is an error only where its derivative matters.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from qiln import ops
from qiln.analysis import Dataflow, calls_any, picked, positions_in
from qiln.ir import (
    Builder,
    Cloning,
    CompileError,
    Const,
    Node,
    Operand,
    Region,
    Var,
    is_inexact,
    walk,
)
from qiln.ops import Tangent
from qiln.transforms.removable import Roots


def jvp(
    builder: Builder,
    nodes: Sequence[Node],
    seeds: Mapping[Var, Operand],
    outputs: Sequence[Operand],
) -> list[Tangent]:
    """Emit the nodes with their tangents, given those of `seeds`. Gives those of the outputs."""
    flow = Dataflow(nodes, derivatives=True)
    varied = flow.after(seeds)
    active, calls = varied & flow.before(outputs), []
    for node in walk(nodes):
        if isinstance(node.op, ops.Forbidden) and not varied.isdisjoint(node.operands):
            raise CompileError(node.op.reason, node.location)
        if isinstance(node.op, ops.Host) and not active.isdisjoint(node.results):
            calls.append(node)
    if calls:
        # Blame the call where the derivative enters Python. In a loop, an earlier one may be
        # active only because of what this one did in the iteration before.
        outside = flow.after(seeds, {result for call in calls for result in call.results})
        for call in calls:
            if not outside.isdisjoint(call.operands):
                raise _no_derivative(call)
    forward = _Forward(builder, active, seeds, Roots(nodes, flow))
    forward.nodes(nodes)
    return [forward.tangents.get(output) for output in outputs]


def _no_derivative(node: Node) -> CompileError:
    op, name = node.op, node.op.name
    if isinstance(op, ops.Host | ops.Custom):
        name = op.label
    elif isinstance(op, ops.UfuncLoop):
        name = op.ufunc.replace("_umath_linalg.", "")
    elif isinstance(op, ops.Recur):
        name = "a recursive call that passes through a transformation"
    advice = "Give it one with qiln.custom_jvp, or pass its arguments through lax.stop_gradient"
    if isinstance(op, ops.Custom):
        advice = "Its rule does not reach this order. Call it inside all of the transformations"
    return CompileError(f"{name} has no derivative. {advice}", node.location)


class _Forward:
    """Emits nodes with their tangents, with the interface `ops.Tangents` that the rules use."""

    def __init__(
        self, builder: Builder, active: set[Var], seeds: Mapping[Var, Operand], roots: Roots
    ) -> None:
        self.builder, self.active, self.roots = builder, active, roots
        self.tangents: dict[Operand, Operand] = dict(seeds.items())
        self.functions: dict[int, list[int]] = {}
        """For each recursive function around the node at hand, its results that have tangents."""
        self.boundaries = ops.Boundaries()

    def term(self, operand: Operand) -> ops.Term:
        return ops.Term(self.builder, operand)

    def dense(self, tangent: Tangent, like: Operand) -> Operand:
        return tangent or ops.zeros(self.builder, *like.type)

    def wants(self, result: Var) -> bool:
        return result in self.active

    def dense_tangents(self, values: Sequence[Operand], positions: Sequence[int]) -> list[Operand]:
        return [self.dense(self.tangents.get(v), v) for v in picked(values, positions)]

    def fresh(self, variables: Sequence[Var], positions: Sequence[int]) -> list[Var]:
        """New variables for the tangents of some parameters or results."""
        primals = picked(variables, positions)
        fresh = [Var(var.type, f"d_{var.name}" if var.name else "") for var in primals]
        self.tangents.update(zip(primals, fresh, strict=True))
        return fresh

    def nodes(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self.builder.location = node.location
            # A call must follow its function's new signature, even if its own results are inactive.
            calls, op = calls_any(node, self.functions), node.op
            if not calls and self.active.isdisjoint(node.results):
                self.builder.keep(node)
            elif calls or (isinstance(op, ops.ControlFlow) and not isinstance(op, ops.Recur)):
                self.control(node)
            elif self.tangents.keys().isdisjoint(node.uses):
                self.builder.keep(node)
            elif isinstance(op, ops.Custom):
                self.custom(node, op)
            else:
                self.by_rule(node)

    def by_rule(self, node: Node) -> None:
        builder, op = self.builder, node.op
        given = [self.tangents.get(operand) for operand in node.operands]
        found = None
        if isinstance(op, ops.CustomLinear):
            raise TypeError(ops.NO_FORWARD_MODE)
        place = len(builder.block.nodes)
        if isinstance(op, ops.Differentiable):
            # The tangent of an even power of a root must not pass through that root.
            smooth = self.roots.smooth_form(node)
            found = self.by_way_of(smooth) if smooth else op.jvp(self, node, *given)
        if found is not None:
            # Only now is it known that there is a rule. Its nodes may use this one's results,
            # so this one goes in front of them.
            builder.keep(node)
            builder.block.nodes.insert(place, builder.block.nodes.pop())
        elif isinstance(op, ops.Composite):
            found = self.lowered(node, op)
        else:
            raise _no_derivative(node)
        for result, tangent in zip(node.results, found, strict=True):
            if tangent and result in self.active:
                # See `removable.py`: the difference of an element and itself is constant.
                if same := self.roots.cancels(builder, node):
                    tangent = ops.select(builder, same, Const(0, result.dtype), tangent)
                if tangent.shape != result.shape:
                    tangent = ops.full(builder, tangent, result.shape)
                self.tangents[result] = tangent

    def by_way_of(self, region: Region) -> list[Tangent]:
        """Emit a region that stands in for a node, and give the tangents of what it yields."""
        seeds = {use: self.tangents[use] for use in region.uses if use in self.tangents}
        return jvp(self.builder, region.nodes, seeds, region.results)

    def lowered(self, node: Node, op: ops.Composite) -> list[Tangent]:
        """Differentiate an op that has no rule by way of the ops that it lowers to."""
        scratch = Builder(node.location)
        for result, value in zip(node.results, op.lower(scratch, node) or (), strict=True):
            ops.define(scratch, result, value)
        wanted = list(filter(self.wants, node.results))
        found = dict(zip(wanted, self.by_way_of(scratch.block.region((), wanted)), strict=True))
        return [found.get(result) for result in node.results]

    def custom(self, node: Node, op: ops.Custom) -> None:
        """Replace the node by the user's rule, which yields the results and then their tangents."""
        if any(use in self.tangents for use in node.uses.difference(node.operands)):
            message = (
                f"{op.label} has a custom derivative, but closes over a value that is being "
                "differentiated. Pass that value as an argument"
            )
            raise CompileError(message, node.location)
        if len(node.regions) < 2:
            raise _no_derivative(node)
        rule, count = node.regions[1], len(node.results)
        given = [self.dense(self.tangents.get(o), o) for o in filter(is_inexact, node.operands)]
        values = Cloning(rule.params, given).inline(self.builder, rule)
        for result, value in zip(node.results, values, strict=False):
            ops.define(self.builder, result, value)
        for result, tangent in zip(filter(is_inexact, node.results), values[count:], strict=True):
            self.tangents[result] = ops.cast(self.builder, tangent, result.shape)

    def control(self, node: Node) -> None:
        """A loop, a branch or a call passes the active tangents after its own values."""
        op = node.op
        if not isinstance(op, ops.ControlFlow):
            raise _no_derivative(node)
        edge = self.boundaries.of(node)
        entering = positions_in(edge.params, self.active)
        leaving = positions_in(edge.receivers, self.active)
        if isinstance(op, ops.Recursion):
            self.functions[op.label] = leaving
        elif isinstance(op, ops.Recur):
            leaving = self.functions[op.label]
        operands, regions = [*node.operands, *self.dense_tangents(node.operands, entering)], []
        for region in node.regions:
            with self.builder.inside() as block:
                params = [*region.params, *self.fresh(edge.params, entering)]
                self.nodes(region.nodes)
                yields = [*region.results, *self.dense_tangents(region.results, leaving)]
            regions.append(block.region(params, yields))
        if isinstance(op, ops.Recursion):
            del self.functions[op.label]
        results = [*node.results, *self.fresh(node.results, leaving)]
        self.builder.keep(node.replace(operands=operands, results=results, regions=regions))
