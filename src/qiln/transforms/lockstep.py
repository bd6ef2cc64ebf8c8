"""Rewrites control flow so that all elements of a batch reach each collective together.

Elements may differ in the arm that they take. As in JAX, all of them then take part in every arm's
collectives, so an arm's nodes up to its last collective move in front of the branch:

    %y: f64 = branch %p                     %s: f64 = collective %x, %i
      {                                     %y: f64 = branch %p
        %s: f64 = collective %x, %i           {
        %0: f64 = divide %x, %s       ->        %0: f64 = divide %x, %s
        yield %0                                yield %0
      }                                       }
      { yield %x }                            { yield %x }

Elements may also differ in how long they loop. The loop then runs until the last of them is done,
and its body becomes the arm of such a branch.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NoReturn

from qiln import ir, ops
from qiln.analysis import Dataflow, depending_on
from qiln.ir import INDEX, INT64, Builder, CompileError, Const, Effect, Node, Operand, Region, Var

_ZERO, _ONE = Const(0, INT64), Const(1, INT64)
_DIVERGES = "it is in a loop or a branch whose path differs between the elements, and"


def collectives(nodes: Sequence[Node], counter: Var) -> list[Node]:
    """The collectives over this counter's batch, at any depth."""
    inside = ir.walk(node for node in nodes if counter in node.uses)
    return [n for n in inside if isinstance(n.op, ops.Collective) and n.operands[1] is counter]


def varying_in(nodes: Sequence[Node], counter: Var, varying: Collection[Var] = ()) -> set[Var]:
    """The values that may differ across the batch. A collective gives all elements the same."""
    shared = {node.result for node in collectives(nodes, counter)}
    return depending_on(nodes, [counter, *varying], shared)


def refuse_collective(node: Node, reason: str) -> NoReturn:
    raise CompileError(f"the batch cannot reach this collective together: {reason}", node.location)


def converged(node: Node, counter: Var, varying: Collection[Var]) -> list[Node] | None:
    """Nodes to replace one with collectives whose path differs across the batch, or else None."""
    if not isinstance(node.op, ops.Branch | ops.Loop):
        return None
    differing = varying_in([node], counter, varying)
    if differing.isdisjoint(ops.boundary(node).steering):
        return None
    for inner in collectives([node], counter):
        assert isinstance(inner.op, ops.Collective)
        # An element saves no residuals for a path that it does not take.
        if inner.op.differentiated:
            reason = "under a derivative inside the vmap. Take the derivative of the vmap"
            refuse_collective(inner, f"{_DIVERGES} {reason}")
    if isinstance(node.op, ops.Branch):
        return _hoisted(node, counter)
    return _masked(node, node.op, counter, differing)


def _hoisted(node: Node, counter: Var) -> list[Node]:
    before, arms = list[Node](), []
    for arm in node.regions:
        places = [k + 1 for k, inner in enumerate(arm.nodes) if collectives([inner], counter)]
        stop = max(places, default=0)
        if Region((), arm.nodes[:stop], ()).effects & (Effect.IMPURE | Effect.WRITES):
            reason = "it follows a call into Python there. Move it in front of that call"
            refuse_collective(collectives(arm.nodes, counter)[-1], f"{_DIVERGES} {reason}")
        before += arm.nodes[:stop]
        arms.append(Region((), arm.nodes[stop:], arm.results))
    return [*before, node.replace(regions=arms)]


def _require_maskable(node: Node, op: ops.Loop, counter: Var, counts_alone: bool) -> None:
    """An element that is done runs the body's collectives on its last carries."""
    body, edge, own = node.body, ops.boundary(node), collectives([node], counter)
    if any(set(edge.params).intersection(ir.variables_in(p.shape)) for p in edge.params):
        refuse_collective(own[0], f"{_DIVERGES} an array changes its size there")
    # Such an element's counter is past the range for which the tracer has left out checks.
    if counts_alone and any(
        inner.op.indexed and edge.counter in ir.variables_in(inner.sizes) for inner in body.walk()
    ):
        refuse_collective(own[0], f"{_DIVERGES} whose counter is an index. Give it one length")
    # The next condition is computed from the next carries, which such an element does not have.
    flow = Dataflow(body.nodes)
    for inner in own if op.conditional else ():
        going, *others = (value in flow.after(inner.results) for value in body.results)
        if going and not any(others):
            refuse_collective(inner, f"{_DIVERGES} in its condition. Compute it in the body")


def _masked(node: Node, op: ops.Loop, counter: Var, differing: set[Var]) -> list[Node]:
    """A loop that goes on while any element does. The others keep their carries."""
    builder, body, edge = Builder(node.location), node.body, ops.boundary(node)
    counts_alone = not differing.isdisjoint(ir.variables_in(node.sizes))
    _require_maskable(node, op, counter, counts_alone)
    params, inputs, results = list(edge.params), list(edge.inputs), list(node.results)
    if counts_alone:  # Each element then carries a counter of its own.
        params, inputs = [*params, edge.counter], [*inputs, _ZERO]
        results.append(Var(INDEX))

    def goes_on(carries: Sequence[Operand]) -> Operand:
        going = carries[0] if op.conditional else ir.TRUE
        if not counts_alone:
            return going
        has_room = ops.ufunc(builder, "less", carries[-1], ops.size(builder, node.sizes[0]))
        return ops.ufunc(builder, "bitwise_and", going, has_room)

    def any_goes_on(carries: Sequence[Operand]) -> Operand:
        flag = ops.convert(builder, goes_on(carries), INT64)
        count = builder.emit(ops.Collective(), [flag, counter], INDEX)
        return ops.ufunc(builder, "greater", count, _ZERO)

    def step() -> list[Operand]:
        builder.block.nodes += body.nodes
        own = [ops.ufunc(builder, "add", edge.counter, _ONE)] if counts_alone else []
        return [*body.results, *own]

    first, shared = any_goes_on(inputs), Var(INDEX, "i") if counts_alone else edge.counter
    with builder.inside() as block:
        carries = ops.branch(builder, goes_on(params), step, lambda: params)
        yields = [any_goes_on(carries), *carries]
    region = block.region([shared, Var(first.type, "going"), *params], yields)
    limit, results = () if counts_alone else node.sizes, [Var(first.type), *results]
    builder.keep(Node(ops.Loop(True), [first, *inputs], results, limit, [region], node.location))
    return builder.block.nodes
