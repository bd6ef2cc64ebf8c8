"""Which values flow into which. One graph spans all regions, so no loop needs a fixed point."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from qiln import ops
from qiln.ir import COMPLEX128, FLOAT64, Node, Operand, Region, Type, Var, is_inexact, variables_in

CONTROL = (ops.Loop, ops.Branch, ops.Call)


class Dataflow:
    """With `derivatives`, only the flows that a tangent follows."""

    def __init__(self, nodes: Sequence[Node], derivatives: bool = False) -> None:
        self.derivatives = derivatives
        self._functions: dict[int, Node] = {}
        self._targets: dict[Var, list[Var]] = defaultdict(list)
        self._sources: dict[Var, list[Var]] = defaultdict(list)
        self.crossings: list[tuple[Operand, Var]] = []
        """Each value that enters or leaves a region, with the variable that receives it."""
        for source, target in (*self._edges(nodes), *self.crossings):
            if isinstance(source, Var) and (
                not derivatives or (is_inexact(source) and is_inexact(target))
            ):
                self._targets[source].append(target)
                self._sources[target].append(source)

    def _edges(self, nodes: Sequence[Node]) -> Iterator[tuple[Operand, Var]]:
        cross = self.crossings.extend
        for node in nodes:
            op = node.op
            if isinstance(op, ops.Recursion):
                self._functions[op.label] = node
            if isinstance(op, ops.Loop):
                (body,) = node.regions
                carries = body.params[1:]
                cross(zip((*node.operands, *body.results), carries * 2, strict=True))
                cross(zip(carries, node.results, strict=True))
            elif isinstance(op, ops.Branch):
                for arm in node.regions:
                    cross(zip(arm.results, node.results, strict=True))
            elif isinstance(op, ops.Scoped) and not isinstance(op, ops.Job):
                yield from zip(node.regions[0].results, node.results, strict=True)
                yield from _through_gates(node.regions[0]) if isinstance(op, ops.Circuit) else ()
            elif isinstance(op, ops.Call) and op.label in self._functions:
                function = self._functions[op.label]
                (body,) = function.regions
                cross(zip(node.operands, body.params, strict=True))
                given = body.results if node is function else function.results
                cross(zip(given, node.results, strict=True))
            elif not (self.derivatives and isinstance(op, ops.Differentiable) and op.is_flat):
                yield from ((use, result) for use in node.uses for result in node.results)
            for region in node.regions if isinstance(op, (*CONTROL, ops.Scoped)) else ():
                yield from self._edges(region.nodes)

    def after(
        self,
        values: Iterable[Operand],
        barriers: Container[Var] = (),
        needs: Mapping[Var, Sequence[Operand]] | None = None,
    ) -> set[Var]:
        """These values, and all that they flow into without reaching one of the `barriers`.

        A value in `needs` is reached only once all of those that it lists are.
        """
        return _closure(values, self._targets, barriers, needs or {})

    def before(self, values: Iterable[Operand], barriers: Container[Var] = ()) -> set[Var]:
        return _closure(values, self._sources, barriers, {})


def depending_on(nodes: Sequence[Node], values: Iterable[Var]) -> set[Var]:
    """These values, and all that may change with them, by way of data or of the path taken."""
    flow, found = Dataflow(nodes), set(values)
    while True:
        found, steered = flow.after(found), set[Var]()
        for node in Region((), nodes, ()).walk():
            steering = [
                *variables_in(node.sizes),
                *node.operands[: isinstance(node.op, ops.Branch)],
            ]
            if isinstance(node.op, ops.Loop) and node.op.conditional:
                steering.append(node.regions[0].params[1])
            if isinstance(node.op, CONTROL) and not found.isdisjoint(steering):
                steered.update(node.results)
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
        for node in Region((), nodes, ()).walk()
        if isinstance(node.op, ops.Convert)
        and node.result in numbers
        and not is_inexact(node.operands[0])
    ]
    return Dataflow(nodes).before(converted).intersection(integers)


def _through_gates(circuit: Region) -> Iterator[tuple[Operand, Var]]:
    """A gate's parameters reach the circuit's queue, and its measurements, wherever those are."""
    angles, matrices = Var(Type(FLOAT64)), Var(Type(COMPLEX128))
    for node in circuit.walk():
        if isinstance(node.op, ops.Gate):
            yield from ((o, matrices if o.shape else angles) for o in node.operands)
        elif isinstance(node.op, ops.Measure):
            yield angles, matrices
            yield from ((matrices, result) for result in node.results)
        elif isinstance(node.op, ops.Queue):
            yield from ((angles if r.dtype == FLOAT64 else matrices, r) for r in node.results)


def _closure(
    values: Iterable[Operand],
    edges: dict[Var, list[Var]],
    barriers: Container[Var],
    needs: Mapping[Var, Sequence[Operand]],
) -> set[Var]:
    found = {value for value in values if isinstance(value, Var)}
    todo = list(found)
    while todo:
        for var in edges.get(todo.pop(), ()):
            if var not in found and var not in barriers and found.issuperset(needs.get(var, ())):
                found.add(var)
                todo.append(var)
    return found


def picked(values: Sequence[Operand], positions: Iterable[int]) -> list[Operand]:
    return [values[k] for k in positions]


def positions_in(variables: Sequence[Var], chosen: set[Var]) -> list[int]:
    return [k for k, var in enumerate(variables) if var in chosen]
