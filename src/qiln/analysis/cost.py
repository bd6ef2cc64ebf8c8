"""Estimates of the work in loops.

The back end uses them to decide which loops are worth LLVM's optimiser, threads, or a test for
Ctrl-C.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from qiln import ops
from qiln.analysis.aliasing import targets
from qiln.analysis.use_def import defined_in, definitions, written_out
from qiln.ir import INDEX, Atom, Node, Operand, Region, Shape, Size, Var, size_of

_KERNEL_CALL, _LIBRARY_CALL = 10, 40
"""About how many unoptimised scalar ops take as long as one such call."""
_SCALAR = 2
"""What an addition costs outside a vector."""
_UNKNOWN_COUNT, _UNKNOWN_PARALLEL_COUNT = 32, 1 << 14
"""The guess for a count that is not known yet, and the guess in a loop declared parallel."""
_BRIEF = 1 << 16


def _overhead(node: Node) -> int:
    """What the node costs however well the loop around it is compiled. 0 for scalar code."""
    op = node.op
    if isinstance(op, ops.Routine | ops.Host):
        return 10 * _LIBRARY_CALL
    if isinstance(op, ops.MatMul | ops.MatVecPair | ops.Sort | ops.UfuncLoop):
        return _LIBRARY_CALL
    if isinstance(op, ops.Loop):
        return 0 if is_hot(node) else _LIBRARY_CALL
    stores_array = isinstance(op, ops.Store) and node.operands[1].shape
    return _KERNEL_CALL if stores_array or isinstance(op, ops.Kernel) else 0


def _scalar_ops(region: Region) -> int:
    """How many ops lie on the longest path through a region, apart from inner loops."""
    branches = (n for n in region.nodes if isinstance(n.op, ops.Branch))
    own = sum(not node.regions and not isinstance(node.op, ops.Release) for node in region.nodes)
    return own + sum(max(map(_scalar_ops, node.regions)) for node in branches)


def is_hot(loop: Node) -> bool:
    """Whether the loop's time goes to scalar code, and not to calls that every iteration makes."""
    if isinstance(loop.op, ops.Loop) and (loop.op.blocks or loop.op.tiles):
        return False
    return sum(map(_overhead, loop.body.nodes)) <= _scalar_ops(loop.body)


def queueing_loops(body: Region) -> set[Node]:
    """The loops that fill a circuit's queue, or read the derivatives of its angles.

    Simulating the gates takes longer than these loops do, so they are not worth optimising.
    """
    found, rows, cotangents = set[Node](), set[Operand](), set[Operand]()

    def follow_rows_backwards(region: Region) -> None:
        for node in reversed(region.nodes):
            if isinstance(node.op, ops.Routine):
                rows.update(node.op.queued_rows(node))
            if isinstance(node.op, ops.Loop):
                for carry in ops.boundary(node).carries:
                    if carry.result in rows:
                        found.add(node)
                        rows.update([carry.initial, carry.yielded])
            elif not rows.isdisjoint(node.results):
                rows.update(node.operands[:1])
            for inner in node.regions:
                follow_rows_backwards(inner)

    follow_rows_backwards(body)
    for node in body.walk() if rows else ():
        if isinstance(node.op, ops.Routine):
            cotangents.update(node.op.angle_cotangents(node))
        elif isinstance(node.op, ops.Kernel) and not cotangents.isdisjoint(node.uses):
            cotangents.update(result for _, result in targets(node))
        elif isinstance(node.op, ops.Loop):
            for carry in ops.boundary(node).carries:
                if carry.initial in cotangents:
                    found.add(node)
                    cotangents.update([carry.param, carry.result])
    return found


def cold_loops(body: Region) -> set[Node]:
    """The loops that are not worth optimising: those marked `cold`, and those that queue gates."""
    marked = (node for node in body.walk() if isinstance(node.op, ops.Loop) and node.op.cold)
    return queueing_loops(body).union(marked)


Work = Counter[tuple[Size, ...]]
"""A sum of products of sizes, each with its factor. As a single size it might overflow."""


class Estimate:
    """The work of a loop in additions, in terms of the sizes that are known as it starts.

    `total` is that of the whole loop. `calls` has that of one run of each kernel or product in it.
    """

    def __init__(self, loop: Node, op: ops.Loop) -> None:
        self.known = loop.uses
        self.guess = _UNKNOWN_PARALLEL_COUNT if op.independent else _UNKNOWN_COUNT
        self.middles: dict[Atom, Size] = {}
        """Each counter is taken to be halfway, which is its mean."""
        self.total: Work = Counter()
        self.calls: Work = Counter()
        self._add(loop, 1, ())

    def _product(self, factor: int, sizes: Iterable[Size]) -> tuple[int, Shape]:
        """A product as a number and known sizes, with a guess for each unknown size."""
        kept = []
        for size in (each.substitute(self.middles) for each in sizes):
            if size.constant is None and self.known >= size.leaves:
                kept.append(size)
            else:
                factor *= self.guess if size.constant is None else size.constant
        return factor, tuple(kept)

    def _add(self, node: Node, factor: int, around: Shape) -> None:
        """Add the work of a node that runs `factor` times the product of `around`."""
        op = node.op
        if isinstance(op, ops.Loop) and not op.conditional:
            edge = op.boundary(node)
            count, sizes = self._product(1, edge.extents)
            self.middles[edge.counter] = (sizes[0] if sizes else Size.of(count)) // 2
            factor, around = factor * count, (*around, *sizes)
        elif isinstance(op, ops.Loop | ops.Recursion):
            factor *= self.guess
        elif not isinstance(op, ops.Branch):
            cost, domain = _call_cost(node)
            cost, sizes = self._product(cost, domain)
            self.total[(*around, *sizes)] += factor * cost
            if domain:
                self.total[around] += factor * _SCALAR * _KERNEL_CALL
                self.calls[sizes] = max(self.calls[sizes], cost)
            return
        # All arms of a branch count, since it is not known which one runs.
        for region in node.regions:
            for inner in region.nodes:
                self._add(inner, factor, around)


def scalar_cost(node: Node) -> int:
    return max(node.op.cost(node), 1) if isinstance(node.op, ops.Fusible) else 1


def _call_cost(node: Node) -> tuple[int, Shape]:
    """The cost of each point of a domain, and the domain."""
    op = node.op
    if isinstance(op, ops.Kernel):
        return sum(map(scalar_cost, node.body.nodes)) + 1, op.domain(node)
    if isinstance(op, ops.MatMul):
        return 1, (*node.operands[0].shape, node.result.shape[-1])
    if isinstance(op, ops.MatVecPair):
        return 2, node.operands[0].shape
    if isinstance(op, ops.Routine):
        state = next(v for v in (*node.results, *node.operands) if v.dtype.kind == "c")
        return _LIBRARY_CALL, state.shape
    if isinstance(op, ops.Sort | ops.UfuncLoop | ops.Clone):
        return 2 if isinstance(op, ops.Clone) else _LIBRARY_CALL, node.operands[0].shape
    return _SCALAR * scalar_cost(node), ()


def is_leaf(loop: Node) -> bool:
    """Whether it computes with scalars alone, and holds no other loop."""
    inside = loop.body.walk()
    return not any(_overhead(n) or isinstance(n.op, ops.Loop | ops.Call) for n in inside)


def _walks_an_array(loop: Node) -> bool:
    """Whether each iteration touches an element at a carry that moves by a fixed step."""
    nodes, carries = loop.body.nodes, ops.boundary(loop).carries
    sizes: dict[Operand, Size] = {n.result: n.sizes[0] for n in nodes if type(n.op) is ops.SizeOf}
    moving = {
        param
        for _, param, yielded, _ in carries
        if param.type == INDEX and yielded in sizes and (sizes[yielded] - Size.of(param)).constant
    }
    for node in nodes if moving else ():
        if isinstance(node.op, ops.CheckIndex):
            index: Shape = (sizes.get(node.operands[0]) or size_of(node.operands[0]),)
        else:
            index = node.sizes if isinstance(node.op, ops.View | ops.Update) else ()
        if any((size - size.offset).atom in moving for size in index):
            return True
    return False


def _follows_counter(body: Region, counter: Var) -> bool:
    """Whether an index moves by a fixed step. In a ring's `a[i - start]`, it need not."""
    makers, inside = definitions(body.nodes), defined_in(body)
    for node in body.nodes:
        if isinstance(node.op, ops.CheckIndex):
            index: Shape = (size_of(node.operands[0]),)
        else:
            index = node.sizes if isinstance(node.op, ops.View | ops.Update) else ()
        for size in (written_out(each, makers) for each in index):
            step = size.coefficient(counter).constant
            if step and inside.isdisjoint((size - Size.of(counter) * step).leaves):
                return True
    return False


def is_brief(loop: Node) -> bool:
    """Whether it is sure to end soon: it is short, or does little for each element of an array."""
    body, edge = loop.body, ops.boundary(loop)
    if not is_leaf(loop):
        return False
    cost = sum(map(scalar_cost, body.walk()))
    if not edge.extents:
        return cost < _LIBRARY_CALL and _walks_an_array(loop)
    if (count := edge.extents[0].constant) is not None and count * cost < _BRIEF:
        return True
    # If an index moves in every iteration, an array's length limits the number of iterations.
    return cost < _LIBRARY_CALL and _follows_counter(body, edge.counter)
