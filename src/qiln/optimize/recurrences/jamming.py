"""Runs a few iterations of an outer loop side by side, where each is a slow chain of dependent ops.

This is unroll-and-jam, for nests in which neither loop can use vectors or threads, as in dynamic
programming, Gauss-Seidel sweeps and cascades of filters. The processor overlaps the chains of the
rows. Every element goes through the same ops as before, so no result changes.

    for [%n]  (%i) {                  for [floordiv(%n, 2)]  (%b) {
      for [%m]  (%j) {                  for [%m]  (%j) {
        body(%i, %j)          ->          body(2*%b, %j)
      }                                   body(2*%b + 1, %j)
    }                                   }
                                      }
                                      for [%n - 2*floordiv(%n, 2)] ... the rows that are left

A later row then runs ahead of the rest of an earlier one. That is allowed only if the two cannot
touch one element there, unless both read it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from qiln import analysis, ops
from qiln.analysis import Dependent, Obstacle, plan_loop
from qiln.ir import INDEX, Atom, Builder, Cloning, Node, Operand, Program, Region, Shape, Size, Var
from qiln.optimize.recurrences.forwarding import Forwarding
from qiln.optimize.recurrences.splicing import spliced

FLOAT_ROWS, INTEGER_ROWS = 4, 2
"""How many rows run at a time. Integer ops have less latency to hide."""
MAX_NODES, MIN_COUNT = 32, 16
"""The largest nest to copy, and the shortest inner loop, if its length is known."""
_SCALAR = ops.Elementwise | ops.SizeOf | ops.View | ops.Update | ops.Branch | ops.Constant


class _Access(NamedTuple):
    """`step` is the inner loop's counter, or -1 before that loop, or its count after it."""

    array: int
    position: Shape
    step: Size
    writes: bool


def jammed(program: Program, loops: Sequence[Node]) -> Program:
    changes = {loop: _jam(loop, rows) for loop in loops if (rows := _rows(loop))}
    return spliced(program, changes, "several iterations run side by side, and their waits overlap")


def _parts(loop: Node) -> tuple[Sequence[Node], Node, Sequence[Node]]:
    """The nodes before the inner loop, that loop, and the nodes after it."""
    nodes = loop.body.nodes
    k = next(k for k, node in enumerate(nodes) if isinstance(node.op, ops.Loop))
    return nodes[:k], nodes[k], nodes[k + 1 :]


def _obstacle(loop: Node) -> Obstacle | None:
    try:
        plan_loop(loop, ops.Loop())
    except Dependent as reason:
        return reason.obstacle
    return None


def _rows(loop: Node) -> int:
    """How many iterations to run side by side, or 0 to leave the nest alone."""
    (_, inner, _), nodes = _parts(loop), list(loop.body.walk())
    if not loop.op == inner.op == ops.Loop() or len(nodes) > MAX_NODES:
        return 0
    inside, steps = analysis.defined_in(loop.body), [node for node in nodes if node is not inner]
    is_scalar = all(isinstance(node.op, _SCALAR) and not _makes_array(node) for node in steps)
    if not is_scalar or not all(result.shape for result in loop.results):
        return 0
    if (inner.sizes[0].constant or MIN_COUNT) < MIN_COUNT or inner.sizes[0].leaves & inside:
        return 0
    chains = [load.result for load, _, _ in Forwarding(inner).moves]
    if not chains and _obstacle(inner) is Obstacle.CARRIED_VALUE:
        chains = [result for result in inner.results if not result.shape]
    rows = FLOAT_ROWS if any(value.dtype.kind in "fc" for value in chains) else INTEGER_ROWS
    if not chains or (loop.sizes[0].constant or rows) < rows or _obstacle(loop) is None:
        return 0
    return rows if _may_overtake(loop, rows) else 0


def _makes_array(node: Node) -> bool:
    if isinstance(node.op, ops.Update):
        return bool(node.operands[1].shape)
    is_passed = isinstance(node.op, ops.Branch | ops.Constant)
    return not is_passed and any(result.shape for result in node.results)


class _Moved(Exception):
    """An array leaves the carry that it came in, or an old version of it is used."""


def _accesses(loop: Node) -> Iterator[_Access]:
    before, inner, after = _parts(loop)
    edge, own = ops.boundary(loop), ops.boundary(inner)
    latest: list[Operand] = list(edge.params)
    carried = {var for var in analysis.defined_in(loop.body) if var.shape}
    carried -= {node.result for node in loop.body.walk() if isinstance(node.op, ops.Constant)}

    def place(array: Operand) -> int:
        if array not in latest:
            raise _Moved
        return latest.index(array)

    def follow(nodes: Sequence[Node], step: Size) -> Iterator[_Access]:
        for node in nodes:
            if isinstance(node.op, ops.Branch):
                start, ends = list(latest), set[tuple[tuple[int, int], ...]]()
                for arm in node.regions:
                    latest[:] = start
                    yield from follow(arm.nodes, step)
                    places = {place(v): k for k, v in enumerate(arm.results) if v.shape}
                    if any(v is not start[k] and k not in places for k, v in enumerate(latest)):
                        raise _Moved
                    ends.add(tuple(places.items()))
                if len(ends) > 1:
                    raise _Moved
                for k, position in ends.pop():
                    latest[k] = node.results[position]
            elif isinstance(node.op, ops.Update):
                yield _Access(k := place(node.operands[0]), node.sizes, step, True)
                latest[k] = node.result
            elif isinstance(node.op, ops.View) and node.operands[0] in carried:
                yield _Access(place(node.operands[0]), node.sizes, step, False)

    yield from follow(before, Size.of(-1))
    arrays = {place(carry.initial): carry for carry in own.carries if carry.param.shape}
    if len(arrays) != sum(bool(param.shape) for param in own.params):
        raise _Moved
    outside = list(latest)
    for k, carry in arrays.items():
        latest[k] = carry.param
    yield from follow(inner.body.nodes, Size.of(own.counter))
    for k, carry in arrays.items():
        if latest[k] is not carry.yielded:
            raise _Moved
        latest[k] = outside[k] = carry.result
    if latest != outside:
        raise _Moved
    yield from follow(after, inner.sizes[0].clamped())
    if latest != list(edge.yields[0]):
        raise _Moved


def _may_overtake(loop: Node, rows: int) -> bool:
    """Whether no access of a later row meets one of an earlier row at a later step."""
    from qiln.analysis.nests import is_satisfiable  # Few nests get this far.

    try:
        accesses = list(dict.fromkeys(_accesses(loop)))
    except _Moved:
        return False
    inner, inside = _parts(loop)[1], analysis.defined_in(loop.body)
    i, j = ops.boundary(loop).counter, ops.boundary(inner).counter
    distance, other = Size.of(Var(INDEX)), Size.of(Var(INDEX))
    later: dict[Atom, Size] = {i: Size.of(i) + distance, j: other}
    limits = [distance - 1, rows - 1 - distance, Size.of(i)]
    for a, b in product(accesses, repeat=2):
        if a.array == b.array and (a.writes or b.writes):
            # An axis whose index is computed in the nest may hold anything.
            axes = (
                pair
                for pair in zip(a.position, b.position, strict=True)
                if analysis.leaves_of(pair) & inside <= {i, j}
            )
            gaps = [x - y.substitute(later) for x, y in axes]
            steps = [step for step, own in ((a.step, a), (other, b)) if j in own.step.leaves]
            ranges = [size for step in steps for size in (step, inner.sizes[0] - 1 - step)]
            is_ahead = a.step - b.step.substitute(later) - 1
            if is_satisfiable([*limits, *ranges, is_ahead], gaps):
                return False
    return True


def _jam(loop: Node, rows: int) -> list[Node]:
    (before, inner, after), edge = _parts(loop), ops.boundary(loop)
    own, builder, count = ops.boundary(inner), Builder(loop.location), loop.sizes[0].clamped()
    scalars = [carry for carry in own.carries if not carry.param.shape]

    def run(copy: Cloning, nodes: Sequence[Node], arrays: dict[Operand, Operand]) -> None:
        """Emit one row's copy of the nodes. `arrays` has the newest value of each array."""
        for old, new in arrays.items():
            assert isinstance(old, Var)
            copy.bind(old, new)
        copy.inline(builder, Region((), nodes, ()))

    # The names that the carried arrays have at the edges of the three parts.
    entering = _newest(edge.params, before)
    inside = [own.params[own.inputs.index(a)] if a in own.inputs else a for a in entering]
    yielded = [own.yields[0][own.params.index(a)] if a in own.params else a for a in inside]
    leaving = [own.results[own.params.index(a)] if a in own.params else a for a in inside]

    def in_turn(
        copies: Sequence[Cloning],
        nodes: Sequence[Node],
        names: tuple[Sequence[Operand], Sequence[Operand]],
        arrays: Sequence[Operand],
    ) -> Sequence[Operand]:
        for copy in copies:
            run(copy, nodes, dict(zip(names[0], arrays, strict=True)))
            arrays = copy.operands(names[1])
        return arrays

    def block(number: Size, *arrays: Operand) -> Sequence[Operand]:
        copies = [_row(builder, edge.counter, number * rows + k) for k in range(rows)]
        latest = in_turn(copies, before, (edge.params, entering), arrays)
        # An array that the inner loop only reads is no carry of it.
        written = [k for k, array in enumerate(inside) if array in own.params]
        pairs = list(product(copies, scalars))

        def merged(values: Sequence[Operand]) -> list[Operand]:
            new = dict(zip(written, values, strict=False))
            return [new.get(k, array) for k, array in enumerate(latest)]

        def step(j: Size, *carries: Operand) -> Sequence[Operand]:
            for (copy, carry), value in zip(pairs, carries[len(written) :], strict=True):
                copy.bind(carry.param, value)
            for copy in copies:
                copy.bind(own.counter, ops.size(builder, j))
            now = in_turn(copies, inner.body.nodes, (inside, yielded), merged(carries))
            return [*(now[k] for k in written), *(copy.operand(c.yielded) for copy, c in pairs)]

        initial = [*(latest[k] for k in written), *(copy.operand(c.initial) for copy, c in pairs)]
        results = ops.for_range(builder, inner.sizes[0], initial, step)
        for (copy, carry), value in zip(pairs, results[len(written) :], strict=True):
            copy.bind(carry.result, value)
        return in_turn(copies, after, (leaving, edge.yields[0]), merged(results))

    def single(number: Size, *arrays: Operand) -> Sequence[Operand]:
        copy = _row(builder, edge.counter, count // rows * rows + number)
        copy.bind_all(edge.params, arrays)
        return copy.inline(builder, loop.body)

    results = ops.for_range(builder, count // rows, edge.inputs, block)
    if (rest := count - count // rows * rows) != 0:
        ops.for_range(builder, rest, results, single)
    *nodes, last = builder.block.nodes
    return [*nodes, last.replace(results=loop.results)]


def _row(builder: Builder, counter: Var, number: Size) -> Cloning:
    copy = Cloning([counter], [ops.size(builder, number)])
    copy.sizes[counter] = number  # Indices stay plain sizes in the new counter.
    return copy


def _newest(arrays: Sequence[Operand], nodes: Sequence[Node]) -> list[Operand]:
    """What these arrays have become after the nodes."""
    latest = list(arrays)
    for node in nodes:
        if isinstance(node.op, ops.Update):
            latest[latest.index(node.operands[0])] = node.result
        elif isinstance(node.op, ops.Branch):
            ends = _newest(latest, node.regions[0].nodes)
            for value, result in zip(node.regions[0].results, node.results, strict=True):
                if value.shape:
                    latest[ends.index(value)] = result
    return latest
