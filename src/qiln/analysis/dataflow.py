"""Which values flow into which. One graph spans all regions, so no loop needs a fixed point."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from qiln import ops
from qiln.ir import COMPLEX128, FLOAT64, Node, Operand, Region, Type, Var, is_inexact, walk

T = TypeVar("T")


class Dataflow:
    """The graph of some nodes. With `derivatives`, it has only the edges that a tangent follows."""

    def __init__(self, nodes: Sequence[Node], derivatives: bool = False) -> None:
        self.derivatives = derivatives
        self._boundaries = ops.Boundaries()
        self._successors: dict[Operand, list[Var]] = defaultdict(list)
        self._predecessors: dict[Operand, list[Var]] = defaultdict(list)
        self.crossings: list[tuple[Operand, Var]] = []
        """Each value that enters or leaves control flow, with the variable that receives it."""
        for source, target in (*self._edges(nodes), *self.crossings):
            if isinstance(source, Var) and (
                not derivatives or (is_inexact(source) and is_inexact(target))
            ):
                self._successors[source].append(target)
                self._predecessors[target].append(source)

    def _edges(self, nodes: Sequence[Node]) -> Iterator[tuple[Operand, Var]]:
        """The edges of these nodes. Those of control flow are added to `crossings` instead."""
        for node in nodes:
            op = node.op
            # A call of a function around these nodes yields nothing here, and is like any other op.
            if isinstance(op, ops.ControlFlow) and (edge := self._boundaries.of(node)).yields:
                self.crossings += edge.crossings()
            elif isinstance(op, ops.Scoped) and not isinstance(op, ops.Job):
                yield from op.boundary(node).crossings()
                # Gates have no results, so their parameters need edges of their own.
                yield from _through_gates(node.body) if isinstance(op, ops.Circuit) else ()
            elif not (self.derivatives and isinstance(op, ops.Differentiable) and op.is_flat):
                yield from ((use, result) for use in node.uses for result in node.results)
            if node.regions and isinstance(op, ops.ControlFlow | ops.Scoped):
                for region in node.regions:
                    yield from self._edges(region.nodes)

    def after(
        self,
        values: Iterable[Operand],
        barriers: Container[Var] = (),
        needs: Mapping[Var, Sequence[Operand]] = {},
    ) -> set[Var]:
        """These values, and all that they flow into. `reachable` explains the options."""
        return reachable(values, self._successors, barriers, needs)

    def before(self, values: Iterable[Operand], barriers: Container[Var] = ()) -> set[Var]:
        """These values, and all that flow into them."""
        return reachable(values, self._predecessors, barriers)


def depending_on(
    nodes: Sequence[Node], values: Iterable[Var], barriers: Container[Var] = ()
) -> set[Var]:
    """These values, and all that may change with them, by way of data or of the path taken."""
    flow, found = Dataflow(nodes), set(values)
    edges = [ops.boundary(n) for n in walk(nodes) if isinstance(n.op, ops.Loop | ops.Branch)]
    while True:
        found = flow.after(found, barriers)
        # A value that steers a loop or a branch affects all of its results.
        steered = {r for edge in edges if not found.isdisjoint(edge.steering) for r in edge.results}
        if steered <= found:
            return found
        found |= steered


def computed_with(
    nodes: Sequence[Node], inputs: Iterable[Var], outputs: Sequence[Operand]
) -> set[Var]:
    """The integers among the inputs that enter the outputs as numbers, not as counts or indices."""
    integers = [var for var in inputs if not is_inexact(var)]
    if not integers:
        return set()
    numbers = Dataflow(nodes, derivatives=True).before(outputs)
    converted = [
        node.operands[0]
        for node in walk(nodes)
        if isinstance(node.op, ops.Convert)
        and node.result in numbers
        and not is_inexact(node.operands[0])
    ]
    return Dataflow(nodes).before(converted).intersection(integers)


def _through_gates(circuit: Region) -> Iterator[tuple[Operand, Var]]:
    """Edges from the gates' parameters to the circuit's queue and its measurements."""
    # Two placeholders join all gates to all readers, so the number of edges stays linear.
    angles, matrices = Var(Type(FLOAT64)), Var(Type(COMPLEX128))
    for node in circuit.walk():
        if isinstance(node.op, ops.Gate):
            yield from ((o, matrices if o.shape else angles) for o in node.operands)
        elif isinstance(node.op, ops.Measure):
            yield angles, matrices
            yield from ((matrices, result) for result in node.results)
        elif isinstance(node.op, ops.Queue):
            yield from ((angles if r.dtype == FLOAT64 else matrices, r) for r in node.results)


def reachable(
    values: Iterable[Operand],
    edges: Mapping[Operand, Sequence[Var]],
    barriers: Container[Var] = (),
    needs: Mapping[Var, Sequence[Operand]] = {},
) -> set[Var]:
    """The values, and all that the edges lead to from them without reaching one of the `barriers`.

    A value in `needs` is reached only once all of those that it lists are.
    """
    found = {value for value in values if isinstance(value, Var)}
    todo = list(found)
    while todo:
        for var in edges.get(todo.pop(), ()):
            if var not in found and var not in barriers and found.issuperset(needs.get(var, ())):
                found.add(var)
                todo.append(var)
    return found


def picked(values: Sequence[T], positions: Iterable[int]) -> list[T]:
    return [values[k] for k in positions]


def positions_in(values: Sequence[Operand], chosen: Container[Operand]) -> list[int]:
    return [k for k, value in enumerate(values) if value in chosen]
