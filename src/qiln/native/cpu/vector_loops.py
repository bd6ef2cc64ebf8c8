"""Runs blocks of a loop's iterations in vector lanes, and the plain loop where those give up.

    while position < end:
        position = lanes(position, end)       as many blocks as it can
        the plain loop, for a few iterations

`lanes` gives up at a block in which a check fails, before it has stored any of it, or once too few
of its lanes are busy. If that happens soon, the plain loop takes twice as many iterations as last
time. The last block moves back to end with the range, and its lanes that have run already are idle.

The position and the scalar carries lie in slots of memory, which each finished block updates.
"""

from __future__ import annotations

import numpy as np

from qiln import ops
from qiln.analysis import Plan
from qiln.analysis.vectors import LaneCost, LaneLoop
from qiln.ir import BOOL, INDEX, INT64, DType, Node, Operand, Size, Type, Var, variables_in, walk
from qiln.native.cpu.control_flow import Function, Span
from qiln.native.cpu.frame import Frame
from qiln.native.cpu.lane_code import LaneCode, Mask
from qiln.native.cpu.outlining import Outline
from qiln.native.cpu.partial_results import SLOT, combined, start_of
from qiln.native.cpu.scope import Scope
from qiln.native.cpu.threaded_loops import is_independent, none_negative
from qiln.native.llvm import Effort, Lanes, Number, lanes, masks, ufunc_formulas, word

_MAX_LANES = 32
_WAYS, _SETS_BYTES = 8, 4096
"""How many lines the first cache holds of addresses that lie so far apart."""
_BUSY = 0.3
"""The share of busy lanes from which any vector loop is worth going on with."""
_CREDIT = 1 << 12
"""The most that busy blocks may save up against idle ones, in iterations of one lane."""
_SOON, _MAX_PAUSE = 8, 1 << 10
"""In blocks: how soon giving up doubles the plain loop's share, and how large that gets."""


def _mask_dtype(form: LaneLoop) -> DType:
    """As wide as the numbers that the body mostly computes with."""
    steps = (n for n in walk(form.nodes) if isinstance(n.op, ops.Ufunc) and n.results)
    varying = [n.result.dtype for n in steps if n.result in form.divergence.varying]
    sizes = [lanes.part_dtype(dtype).itemsize for dtype in varying if dtype.kind != "b"]
    return np.dtype(np.int32) if 3 * sizes.count(8) < len(sizes) else INT64


class VectorLoop:
    def __init__(self, node: Node, plan: Plan, form: LaneLoop, register_bytes: int) -> None:
        assert isinstance(node.op, ops.Loop)
        self.plan, self.form, self.edge = plan, form, ops.boundary(node)
        self.mask_dtype = _mask_dtype(form)
        vectors = 1 << node.op.vectors.bit_length() - 1
        self.row_steps = list(form.row_steps().values())
        most = _WAYS if self.row_steps else _MAX_LANES
        self.width = min(vectors * register_bytes // self.mask_dtype.itemsize, most)
        self.quorum = max(int(self.width * min(1 / max(LaneCost(form, {}).gain, 1), _BUSY)), 1)
        """How many lanes must be busy for the vectors to beat the plain loop."""
        self.tiles: dict[Operand, Size] = {}
        """Where each tile starts, in the `room` bytes of them all."""
        self.room = Size.of(0)
        for tile in form.tiles:
            self.tiles[tile] = self.room
            self.room += (tile.shape[0] * (self.width * tile.dtype.itemsize) + 63) // 64 * 64
        self.slots = {k: SLOT * number for number, k in enumerate(form.yields, 1)}

    def is_usable(self, scope: Scope) -> Lanes:
        usable = is_independent(scope, self.plan) & none_negative(scope, self.form.signs)
        if len(self.row_steps) > 1:
            # Rows that lie a power of two apart compete for the same few lines of the cache.
            period = _SETS_BYTES >> (len(self.row_steps) - 1).bit_length() - 1
            for step in (scope.size(step + 32) for step in dict.fromkeys(self.row_steps)):
                usable &= (step < period) | ((step & (period - 1)) > 64)
        return usable

    def run(self, function: Function, scope: Scope, node: Node, span: Span | None = None) -> None:
        """It stands in for `Function.loop`."""
        code, edge, width = function.code, ops.boundary(node), self.width
        begin, end = (word(code, ref) for ref in span or ("0", scope.size(edge.extents[0]).ref))
        arrays = [carry for carry in edge.carries if carry.param.shape]
        uses = node.body.uses | {*variables_in(edge.extents)}
        outline = Outline(function, "lanes", scope, [carry.param for carry in arrays], uses)
        arguments = outline.arguments(function, scope, [carry.initial for carry in arrays])
        self.define(Frame(function.unit, Effort.AS_WRITTEN), outline, [t for t, _ in arguments])
        state = code.reserve(SLOT * (1 + len(self.slots)))
        is_usable = self.is_usable(scope) & (end - begin >= width)

        def in_lanes(position: Lanes, *totals: Number) -> list[Number]:
            places = [state, *(code.offset(state, slot) for slot in self.slots.values())]
            for number, place in zip([position, *totals], places, strict=True):
                lanes.store(number, place)
            inner, memory = scope.nested(), Var(Type(BOOL, (self.room + 64,)))
            if self.tiles:
                function.allocate(inner, node, memory)
            tiles = inner.array(memory).data if self.tiles else "null"
            function.pass_on(code.call("i64", outline.name, state, tiles, end.typed, *arguments))
            if self.tiles:
                function.release(inner, memory)
            dtypes = [INT64, *(edge.params[k].dtype for k in self.slots)]
            return [lanes.load(code, *pair) for pair in zip(dtypes, places, strict=True)]

        def turn(position: Lanes, pause: Lanes, *totals: Number) -> list[Number]:
            with code.when(is_usable.ref) as blocks:
                new = in_lanes(position, *totals)
            pairs = zip([position, *totals], new, strict=True)
            first, *merged = (lanes.merged(pair, blocks) for pair in pairs)
            reached = first.parts[0]
            doubled = (pause + pause).intrinsic("smin", _MAX_PAUSE * width)
            pause = (reached - position < _SOON * width).choose(doubled, width)
            stop = (is_usable & (end - reached > pause)).choose(reached + pause, end)
            inner, operands = scope.nested(), list[Operand](edge.inputs)
            for k, total in zip(self.slots, merged, strict=True):
                operands[k] = inner.new_var(edge.params[k].type, total)
            function.loop(inner, node.replace(operands=operands), (reached.ref, stop.ref))
            return [stop, pause, *(inner.number(node.results[k]) for k in self.slots)]

        initial = [
            begin,
            begin.like(width // 2),
            *(scope.number(edge.inputs[k]) for k in self.slots),
        ]
        _, _, *totals = lanes.while_loop(initial, lambda position, *_: position < end, turn)
        for k, total in zip(self.slots, totals, strict=True):
            scope.bind(node.results[k], total)
        for carry in arrays:
            registers = function.registers(scope, [carry.param], [carry.initial])
            function.bind_registers(scope, [carry.result], (ref for _, ref in registers))

    def define(self, frame: Frame, outline: Outline, types: list[str]) -> None:
        code, width = frame.code, self.width
        params = [(type, code.name()) for type in types]
        scope, end = outline.enter(frame, (ref for _, ref in params)), word(code, "%end")
        padding = -word(code, code.let("ptrtoint ptr %tiles to i64")) & 63
        tiles = {
            t: code.offset("%tiles", (padding + scope.size(at)).ref) for t, at in self.tiles.items()
        }
        credit = code.reserve(8)
        code.store(_CREDIT // 8, credit)

        def block(position: Lanes) -> list[Lanes]:
            frame.poll()
            first = position.intrinsic("smin", end - width)
            inner, numbers = scope.nested(), lanes.positions(code, width)
            inner.bind(self.edge.counter, first.spread(width) + numbers)
            live = masks.from_flags(
                numbers >= (position - first).spread(width), self.mask_dtype, width
            )
            body = LaneCode(
                frame, self.form, inner.new_var(INDEX, first), live, credit, self.quorum, tiles
            )
            self.block(body, inner, live)
            lanes.store(following := first + width, "%state")
            saved = lanes.load(code, INT64, credit).parts[0]
            lanes.store(saved.intrinsic("smin", _CREDIT), credit)
            return [(saved < 0).choose(end, following)]

        # A block is not worth it for the last iteration or two.
        start = lanes.load(code, INT64, "%state")
        lanes.while_loop([start], lambda position: end - position > width // 8, block)
        frame.define(
            outline.name,
            ", ".join(["ptr %state", "ptr %tiles", "i64 %end", *map(" ".join, params)]),
        )

    def block(self, body: LaneCode, scope: Scope, live: Lanes) -> None:
        code, edge, width = body.code, self.edge, self.width
        places = {k: code.offset("%state", slot) for k, slot in self.slots.items()}
        before = {k: lanes.load(code, edge.params[k].dtype, places[k]) for k in places}
        starts = {k: start_of(self.plan.reductions[k], edge.params[k], before[k]) for k in places}
        for k, start in starts.items():
            body.bind_plain(scope, edge.params[k], start)
        body.nodes(scope, self.form.nodes, Mask(live, is_whole=True))

        totals = {}
        for k, start in starts.items():
            own = body.plain(scope, self.form.yields[k])
            totals[k] = ufunc_formulas.select(live < 0, own, lanes.spread(start, width))
            if self.plan.reductions[k].check:
                # The sum of numbers as small as these cannot overflow.
                for number, limit in (totals[k], 2**56), (lanes.spread(before[k], width), 2**62):
                    body.fail_in(masks.beyond(number.parts[0], limit), Mask(live))
        body.test_failures()
        for k, total in self.folded(before, totals).items():
            lanes.store(total, places[k])
        body.nodes(scope, self.form.epilogue, Mask(live, is_whole=True))

    def folded(self, before: dict[int, Number], totals: dict[int, Number]) -> dict[int, Number]:
        """Combine each lane with its neighbour, which keeps the order, until one is left."""

        def every_other(start: int, count: int) -> dict[int, Number]:
            order = range(start, count, 2)
            return {k: lanes.join([p.shuffle(order) for p in n.parts]) for k, n in totals.items()}

        count = self.width
        while count > 1:
            totals = combined(self.plan.reductions, every_other(0, count), every_other(1, count))
            count //= 2
        return combined(self.plan.reductions, before, totals)
