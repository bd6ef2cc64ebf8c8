"""What one iteration of a loop costs, as it is and in a vector lane, in cycles of the processor.

The figures are rough, and are those of vectors of four doubles. Lanes gain from the width of the
arithmetic, and from running several chains of dependent steps at once. They lose by moving elements
one by one, by running both arms of a branch, and by waiting for the last lane to leave a loop.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from qiln import ir, ops
from qiln.analysis import affine_in, scalar_cost
from qiln.analysis.vectors.lane_form import LaneLoop
from qiln.ir import INT64, ZERO, Const, Node, Operand, Size

_LANES, _TRIPS, _SHORT_TRIPS = 4, 32, 4
"""The lanes of one register, and the guesses for the length of an inner loop and a short kernel."""
_OP, _LOAD, _STORE, _MISPREDICTION, _KERNEL_CALL = 0.35, 0.4, 0.6, 2.0, 25
_STRIDED, _GATHER, _MASKED_STORE, _SCATTER, _FOLD = 1.0, 1.6, 2.5, 7.0, 0.7
"""For each lane."""
_WAITING = 1.6
"""How much longer the slowest lane of a block is taken to stay in a loop than the mean one."""
_LONG = 100
"""A body with more nodes than this keeps the processor busy with two vectors."""
_DIVISIONS = ("floor_divide", "remainder", "fmod")


class _Cycles(NamedTuple):
    scalar: float
    lane: float


class LaneCost:
    """`gain` is how many times as fast the lanes are, with so many `vectors` at a time.

    `gains` has the same figure for the inner loops that would otherwise run in lanes themselves.
    """

    def __init__(self, form: LaneLoop, gains: Mapping[Node, float]) -> None:
        self.form, self.gains, self.divergence = form, gains, form.divergence
        self.moves = 0
        """How many accesses so far take a lane at a time."""
        self.hottest = 0.0, 4
        scalar, lane = self.nodes([*form.nodes, *form.epilogue], 1, False)
        is_long = sum(1 for _ in ir.walk(form.nodes)) > _LONG
        self.scalar, self.vectors = scalar, 2 if is_long else self.hottest[1]
        self.gain = scalar / (lane + _OP + _FOLD * len(form.yields))

    def nodes(self, nodes: Sequence[Node], runs: float, is_masked: bool) -> _Cycles:
        costs = [self.node(node, runs, is_masked) for node in nodes]
        return _Cycles(sum(cost.scalar for cost in costs), sum(cost.lane for cost in costs))

    def node(self, node: Node, runs: float, is_masked: bool) -> _Cycles:
        if isinstance(node.op, ops.Loop):
            return self.loop(node, runs, is_masked)
        if isinstance(node.op, ops.Branch):
            if not node.results and not any(n.op.indexed for n in ir.walk([node])):
                return _Cycles(_OP, _OP / 2)  # It only looks closer at what may be an error.
            diverges = self.divergence.diverges(node)
            arms = [self.nodes(arm.nodes, runs, is_masked or diverges) for arm in node.regions]
            scalar, lane = (sum(each) / len(arms) for each in zip(*arms, strict=True))
            if not diverges:
                return _Cycles(scalar, lane)
            blends = _OP / _LANES * (len(node.results) + len(arms))
            return _Cycles(scalar + _MISPREDICTION * bool(node.results), lane * len(arms) + blends)
        if node.op.indexed:
            return self.access(node, is_masked)
        cost = _arithmetic(node)
        if not self.divergence.varies(node.uses):
            return _Cycles(cost.scalar, cost.scalar / (2 * _LANES))
        is_index = isinstance(node.op, ops.SizeOf | ops.CheckIndex)
        if is_index and not node.operands and self.divergence.step(node.sizes[0]) is not None:
            return _Cycles(0, 0)
        return cost

    def access(self, node: Node, is_masked: bool) -> _Cycles:
        is_load = isinstance(node.op, ops.View)
        scalar, steps = _LOAD if is_load else _STORE, list(map(self.divergence.step, node.sizes))
        is_dense = all(step == 0 for step in steps[:-1]) and steps[-1] in (-1, 0, 1)
        if node.operands[0] in self.form.tiles:
            is_dense, is_masked, steps = steps == [0], False, [None]
        if is_dense and (is_load or not is_masked):
            return _Cycles(scalar, scalar / _LANES)
        self.moves += 1
        if isinstance(node.op, ops.Scatter):
            return _Cycles(2 * scalar, _SCATTER)
        if is_masked or None in steps:
            return _Cycles(scalar, _GATHER if is_load else _MASKED_STORE)
        return _Cycles(scalar, _STRIDED)

    def loop(self, node: Node, runs: float, is_masked: bool) -> _Cycles:
        edge, diverges, moves = ops.boundary(node), self.divergence.diverges(node), self.moves
        trips = min((edge.extents[0].constant if edge.extents else None) or _TRIPS, 32 * _TRIPS)
        opened = self.form.opened
        if opened and edge.counter in opened.counters:
            trips = edge.extents[0].constant or _SHORT_TRIPS
        scalar, lane = self.nodes(node.body.nodes, runs * trips, is_masked or diverges)
        lane += _OP / _LANES * (1 + diverges * (2 + len(node.results)))
        latency, original = _latency(node), self.form.origins.get(node)
        if opened and edge.counter in opened.counters:
            return _Cycles(
                trips * scalar + _KERNEL_CALL * (edge.counter in opened.kernels), trips * lane
            )
        if original is None:
            return _Cycles(0, (_SHORT_TRIPS if opened else trips) * lane)  # It copies a tile.
        is_innermost = not any(isinstance(inner.op, ops.Loop) for inner in original.body.walk())
        if is_innermost:
            # More vectors hide more latency, but need more registers and wait longer for the last.
            is_idle = not diverges or self.moves > moves or latency > 2.5 * _LANES * lane
            self.hottest = max(self.hottest, (runs * trips * lane, 4 if is_idle else 2))
        plain = max(scalar + _OP, latency) / max(self.gains.get(original, 1), 1)
        assert isinstance(original.op, ops.Loop)
        if original.op.as_kernel and self.moves > moves:
            # A kernel does better along the rows than the lanes can do across them.
            counter = ops.boundary(original).counter
            indexed = (n.sizes for n in original.body.walk() if n.op.indexed)
            strided = sum(not _is_dense(index, counter) for index in indexed)
            plain = min(plain, scalar / _LANES + strided * _STRIDED + _KERNEL_CALL / _TRIPS / 4)
        lane = max(lane, latency / (4 * _LANES)) * (_WAITING if diverges else 1)
        return _Cycles(trips * plain, trips * lane)


def _is_dense(index: Sequence[Size], counter: ir.Var) -> bool:
    line = affine_in(index[-1], counter)
    return all(counter not in size.leaves for size in index[:-1]) and (
        line is not None and line.step in (ZERO, 1, -1)
    )


def _division(divisor: int | None) -> _Cycles:
    """No processor divides vectors of integers, but a power of two takes only a shift."""
    if divisor is None:
        return _Cycles(8, 11)
    return _Cycles(_OP, _OP / 2) if divisor > 0 and divisor.bit_count() == 1 else _Cycles(2, 3.5)


def _arithmetic(node: Node) -> _Cycles:
    op, operands = node.op, node.operands
    if isinstance(op, ops.SizeOf):
        atoms = (atom for monomial, _ in node.sizes[0].terms for atom in monomial)
        costs = [_division(a.parts[1].constant) for a in atoms if isinstance(a, ir.Quotient)]
        return max(costs, default=_Cycles(_OP, _OP / 2))
    if isinstance(op, ops.Convert) and operands[0].dtype.kind != "b":
        ends = sorted([operands[0].dtype, node.result.dtype], key=lambda dtype: dtype.kind)
        if ends[0].kind in "cf" and ends[1].kind in "iu" and ends[1].itemsize == 8:
            return _Cycles(0.7, 0.5)
    if not isinstance(op, ops.Ufunc | ops.Checked):
        return _Cycles(_OP, _OP / (_LANES if isinstance(op, ops.Elementwise) else 2))
    dtype, weight = operands[0].dtype, scalar_cost(node)
    if op.function in _DIVISIONS and dtype.kind in "iu":
        return _division(int(operands[1].value) if isinstance(operands[1], Const) else None)
    if op.function == "multiply" and dtype == INT64:
        return _Cycles(0.7, 0.3 if any(isinstance(each, Const) for each in operands) else 0.7)
    if op.function == "divide" and isinstance(operands[1], Const) and operands[1].value in (2, 4):
        return _Cycles(_OP, _OP / _LANES)
    if weight >= 64 or op.function in (*_DIVISIONS, "ratio", "power"):
        return _Cycles(weight or 64, (weight or 64) + 4)  # Each lane makes a call of its own.
    scalar = weight * (_OP if ops.UFUNCS[op.function].cost == 1 else 1)
    return _Cycles(scalar, scalar / _LANES * (2 if isinstance(op, ops.Checked) else 1))


def _latency(loop: Node) -> float:
    """The longest chain of steps from one iteration to the next, through registers or memory."""
    edge = ops.boundary(loop)
    stores = [n for n in loop.body.nodes if isinstance(n.op, ops.Update)]
    ready: dict[Operand, float] = dict.fromkeys(edge.params, 0.0)
    # A loop that is no kernel is taken to read back what it has stored.
    if isinstance(loop.op, ops.Loop) and not loop.op.as_kernel:
        ready.update((store.operands[0], -4.0) for store in stores)

    def visit(nodes: Sequence[Node]) -> None:
        for node in nodes:
            if isinstance(node.op, ops.Loop):
                continue
            for arm in node.regions:
                visit(arm.nodes)
            inputs = [*node.uses, *(value for arm in node.regions for value in arm.results)]
            if times := [ready[value] for value in inputs if value in ready]:
                ready.update(dict.fromkeys(node.results, max(times) + _delay(node)))

    visit(loop.body.nodes)
    ends = [*edge.yields[0], *(store.operands[1] for store in stores)]
    return max((ready.get(value, 0) for value in ends), default=0)


def _delay(node: Node) -> float:
    if isinstance(node.op, ops.View):
        return 6
    if node.regions or not node.results or not node.operands:
        return 1
    weight = scalar_cost(node)
    if node.operands[0].dtype.kind not in "fc":
        return 2 * _arithmetic(node).scalar + 0.3
    return 3 * weight if weight <= 4 else 2 * weight
