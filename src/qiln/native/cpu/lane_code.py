"""The nodes of a `LaneLoop` as vector code, in which each lane runs one iteration of the loop.

A varying number is a vector, a varying boolean is a mask (`llvm/masks.py`), and a uniform value is
a scalar. Where the lanes part at a branch, the arms run in turn under masks, and their results are
blended. A loop that diverges runs until its last lane has left.

Code that could do harm runs only while some lane is active. So a uniform load or check is one that
Python makes too. If a check fails, the function returns, and the plain loop takes over.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple, cast

from qiln import ir, ops
from qiln.analysis import is_brief, is_leaf, scalar_cost
from qiln.analysis.vectors import LaneLoop
from qiln.ir import BOOL, FLOAT64, INT64, Node, Operand, Size, Var
from qiln.native.cpu.frame import Frame
from qiln.native.cpu.scope import Scope
from qiln.native.llvm import Lanes, Number, lanes, masks, ufunc_formulas

PATIENCE = 1 << 20
"""For so many iterations, the lanes that have left an inner loop wait for their later checks."""
_NESTED_PATIENCE = 32
"""How many times as long they wait for a nest, counting the iterations of all its loops."""
_WORTH_SKIPPING = 12
"""The cost of an arm from which it pays to test whether any lane takes it."""
_WORDS = {INT64, FLOAT64}
_LOGIC = {"bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor}


class Mask(NamedTuple):
    """The active lanes. While it `is_whole`, the others repeat earlier iterations, and may load."""

    active: Lanes
    is_whole: bool = False


class LaneCode:
    """One block of `width` iterations, from the one at `first`.

    The word at `credit` counts how many more lanes have been busy than the `quorum`.
    """

    def __init__(
        self,
        frame: Frame,
        form: LaneLoop,
        first: Var,
        live: Lanes,
        credit: str,
        quorum: int,
        tiles: Mapping[Operand, str],
    ) -> None:
        self.frame, self.code, self.form, self.first = frame, frame.code, form, first
        self.divergence, self.credit, self.tiles = form.divergence, credit, tiles
        self.width, self.mask_dtype = live.count, live.dtype
        self.quorum = quorum
        self.live_bits = masks.bits_of(live)
        self.waited: str | None = None
        """Inside a nest that lanes wait for, the word that counts its iterations."""
        self.failures: dict[Lanes, list[Lanes]] = {}
        """By the active lanes, the checks yet to be tested. Arithmetic on garbage is harmless."""
        nodes = list(ir.walk([*form.nodes, *form.epilogue]))
        self.used = {*form.yields.values(), *(v for node in nodes for v in node.operands)}
        self.used.update(ir.variables_in(size for node in nodes for size in node.sizes))
        self.used.update(v for node in nodes for region in node.regions for v in region.results)

    # Values

    def vector(self, scope: Scope, operand: Operand) -> Number:
        number = scope.number(operand)
        if number.parts[0].dtype == BOOL:
            return masks.from_flags(number.parts[0], self.mask_dtype, self.width)
        return lanes.spread(number, self.width)

    def mask(self, scope: Scope, operand: Operand) -> Lanes:
        return self.vector(scope, operand).parts[0]

    def plain(self, scope: Scope, operand: Operand) -> Number:
        """A vector as the formulas and the memory take it, with booleans in place of a mask."""
        vector = self.vector(scope, operand)
        return vector.parts[0] < 0 if operand.dtype == BOOL else vector

    def bind_plain(self, scope: Scope, var: Var, number: Number) -> None:
        scope.bind(var, number)
        scope.bind(var, self.vector(scope, var))

    def as_held_by(self, scope: Scope, var: Var, operand: Operand) -> Number:
        is_varying = var in self.divergence.varying
        return self.vector(scope, operand) if is_varying else scope.number(operand)

    def any(self, mask: Lanes) -> Lanes:
        return masks.any_set(mask, self.frame.unit.vector_bytes)

    def bits(self, mask: Mask) -> Lanes:
        return self.live_bits if mask.is_whole else masks.bits_of(mask.active)

    # Checks

    def give_up_if(self, condition: Lanes) -> None:
        with self.code.rarely(condition.ref, rejoin=False):
            self.code.do("ret i64 0")

    def fail_in(self, failed: Lanes, mask: Mask) -> None:
        self.failures.setdefault(mask.active, []).append(masks.as_dtype(failed, self.mask_dtype))

    def test_failures(self) -> None:
        if self.failures:
            failed = (reduce(operator.or_, own) & active for active, own in self.failures.items())
            self.give_up_if(self.any(reduce(operator.or_, failed)))
            self.failures.clear()

    def test_bounds(self, scope: Scope, index: Size, length: Size, mask: Mask) -> None:
        step, limit = self.divergence.step(index), scope.size(length)
        if limit.count == 1 and (step == 0 or (step is not None and mask.is_whole)):
            start = self.in_first_lane(index)
            ends = dict.fromkeys([start, start + step * (self.width - 1)])
            outside = (scope.size(end).is_outside(limit) for end in ends)
            self.give_up_if(reduce(operator.or_, outside))
        else:
            value = scope.size(index).spread(self.width)
            self.fail_in(value | ((limit - 1).spread(self.width) - value), mask)

    def check(self, scope: Scope, node: Node, mask: Mask) -> None:
        op, operands = node.op, node.operands
        is_varying = self.divergence.varies(
            operands[:1] if isinstance(op, ops.Check) else node.uses
        )
        value = partial(self.mask, scope) if is_varying else scope.lanes
        if not operands:
            return self.test_bounds(scope, node.sizes[0], node.sizes[1], mask)
        if isinstance(op, ops.Check):
            failed = ~value(operands[0])
        elif isinstance(op, ops.CheckIndex):
            index = value(operands[0])
            length = scope.size(node.sizes[0]).spread(index.count)
            scope.bind(node.result, index := index + (index < 0).choose(length, 0))
            failed = index | (length - 1 - index) if is_varying else index.is_outside(length)
        else:
            assert isinstance(op, ops.Checked)
            if not is_varying:
                result, failed = ufunc_formulas.checked(op.function, *map(value, operands))
            elif op.function in ("add", "subtract", "multiply"):
                result, failed = masks.checked(op.function, *map(value, operands))
            else:
                result, overflow = ufunc_formulas.checked(op.function, *map(value, operands))
                failed = overflow.cast("sext", INT64)
            scope.bind(node.result, result)
        return self.fail_in(failed, mask) if is_varying else self.give_up_if(failed)

    # Nodes

    def nodes(self, scope: Scope, nodes: Sequence[Node], mask: Mask) -> None:
        for node in nodes:
            if isinstance(node.op, ops.Branch) and self.divergence.diverges(node):
                self.blended_branch(scope, node, mask)
            elif node.regions or node.op.indexed:
                self.test_failures()
                if isinstance(node.op, ops.Branch):
                    self.uniform_branch(scope, node, mask)
                elif isinstance(node.op, ops.Loop):
                    self.loop(scope, node, mask)
                elif node.operands[0] in self.tiles and not self.divergence.varies(
                    node.sizes[0].leaves
                ):
                    self.in_tile(scope, node, mask)
                else:
                    (self.load if node.results else self.store)(scope, node, mask)
            elif node.effects:
                self.check(scope, node, mask)
            elif node.result in self.divergence.varying:
                self.compute(scope, node, mask)
            else:
                scope.compute(node)

    def compute(self, scope: Scope, node: Node, mask: Mask) -> None:
        op, operands, result = node.op, node.operands, node.result
        name = op.function if isinstance(op, ops.Ufunc) else ""
        register = self.frame.unit.vector_bytes
        if result.dtype == BOOL and (name in _LOGIC or name == "invert"):
            combine = _LOGIC.get(name, operator.invert)
            scope.bind(result, combine(*(self.mask(scope, each) for each in operands)))
        elif op == ops.Convert() and register == 32 and {operands[0].dtype, result.dtype} == _WORDS:
            scope.bind(result, masks.converted(scope.lanes(operands[0]), result.dtype, register))
        elif name and not ufunc_formulas.has_vector_form(name, operands[0].dtype):
            places = [masks.on_stack(self.plain(scope, each), each.dtype) for each in operands]
            answer = masks.on_stack(self.plain(scope, ir.Const(0, result.dtype)), result.dtype)

            def call(lane: Lanes) -> None:
                values = (lanes.load(self.code, operands[0].dtype, at(lane)) for at in places)
                lanes.store(ufunc_formulas.ufunc(name, *values), answer(lane))

            self.test_failures()
            masks.each_lane(self.bits(mask), call)
            start = answer(self.live_bits.like(0))
            self.bind_plain(scope, result, lanes.load(self.code, result.dtype, start, self.width))
        else:
            flags = [v for v in operands if v.dtype == BOOL and v in self.divergence.varying]
            inner = scope.nested() if flags else scope
            for flag in flags:
                assert isinstance(flag, Var)
                inner.bind(flag, self.plain(scope, flag))
            inner.compute(node)
            self.bind_plain(scope, result, inner.number(result))

    # Memory

    def in_first_lane(self, size: Size) -> Size:
        return size.substitute({self.divergence.counter: Size.of(self.first)})

    def locate(self, scope: Scope, node: Node) -> tuple[str, Size, Size | None]:
        """The array's data, the offset in it, and the bytes between lanes if those are even."""
        array = node.operands[0]
        if array in self.tiles:
            lane = Size.of(self.divergence.counter) - Size.of(self.first)
            data, offset = (
                self.tiles[array],
                (node.sizes[0] * self.width + lane) * array.dtype.itemsize,
            )
        else:
            _, data, strides = scope.array(array)
            offset = ir.linear_offset(node.sizes, strides)
        return data, offset, self.divergence.step(offset)

    def start(self, scope: Scope, data: str, offset: Size) -> str:
        """The first lane's address. The constant comes last, so that neighbours share the rest."""
        moving = scope.size(self.in_first_lane(offset) - offset.offset)
        return self.code.offset(self.code.offset(data, moving.ref), offset.offset)

    def load(self, scope: Scope, node: Node, mask: Mask) -> None:
        (data, offset, step), result = self.locate(scope, node), node.result
        dtype, width = result.dtype, self.width
        if result not in self.divergence.varying:
            return scope.load(result, self.start(scope, data, offset))
        if step == dtype.itemsize and mask.is_whole:
            value = lanes.load(self.code, dtype, self.start(scope, data, offset), width)
        elif step == dtype.itemsize and dtype.kind in "iuf" and dtype.itemsize >= 4:
            value = masks.masked_load(dtype, self.start(scope, data, offset), mask.active)
        elif step == -dtype.itemsize and mask.is_whole:
            lowest = self.start(scope, data, offset - dtype.itemsize * (width - 1))
            parts = lanes.load(self.code, dtype, lowest, width).parts
            value = lanes.join([part.shuffle(range(width - 1, -1, -1)) for part in parts])
        elif step is not None and mask.is_whole:
            start = self.start(scope, data, offset)
            value = masks.strided_load(dtype, start, scope.size(step), width)
        else:
            # Some lane reads the array, so it has a first element. The idle lanes read that.
            offsets = (mask.active < 0).choose(scope.size(offset).spread(width), 0)
            value = lanes.gather(dtype, data, offsets)
        return self.bind_plain(scope, result, value)

    def store(self, scope: Scope, node: Node, mask: Mask) -> None:
        """An update or a scatter. Where lanes meet in one element, they come in their order."""
        (data, offset, step), code = self.locate(scope, node), self.code
        dtype, value = node.operands[1].dtype, self.plain(scope, node.operands[1])
        function = node.op.function if isinstance(node.op, ops.Scatter) else None
        bits, after = self.bits(mask), code.label()
        if step == 0 and not function:
            bits = masks.last_bit(bits)
        elif step is not None and not function:
            start, distance = self.start(scope, data, offset), scope.size(step)
            with code.when(bits.equals(2**self.width - 1).ref, rejoin=False):
                if step == dtype.itemsize:
                    lanes.store(value, start)
                else:
                    masks.strided_store(value, start, distance)
                code.jump(after)
        values = masks.on_stack(value, dtype)
        offsets = masks.on_stack(scope.nested().size(offset).spread(self.width), INT64)

        def one(lane: Lanes) -> None:
            place = code.offset(data, code.load("i64", offsets(lane)))
            new = lanes.load(code, dtype, values(lane))
            if function:
                new = ufunc_formulas.ufunc(function, lanes.load(code, dtype, place), new)
            lanes.store(new, place)

        masks.each_lane(bits, one)
        code.jump(after)
        code.start(after)

    def in_tile(self, scope: Scope, node: Node, mask: Mask) -> None:
        tile, dtype = node.operands[0], node.operands[0].dtype
        offset = scope.size(node.sizes[0] * (self.width * dtype.itemsize))
        place = self.code.offset(self.tiles[tile], offset.ref)
        if node.results:
            self.bind_plain(scope, node.result, lanes.load(self.code, dtype, place, self.width))
            return
        value = self.plain(scope, node.operands[1])
        if not mask.is_whole:
            value = _blend(mask.active, value, lanes.load(self.code, dtype, place, self.width))
        lanes.store(value, place)

    # Control flow

    def arm(self, scope: Scope, node: Node, region: ir.Region, mask: Mask) -> list[Number]:
        self.nodes(inner := scope.nested(), region.nodes, mask)
        pairs = zip(node.results, region.results, strict=True)
        return [self.as_held_by(inner, result, value) for result, value in pairs]

    def uniform_branch(self, scope: Scope, node: Node, mask: Mask) -> None:
        code, cases, blocks = self.code, list[list[Number]](), list[str]()
        after = code.label()
        for k, region in enumerate(node.regions):
            own, following = code.label(), code.label()
            is_last = k == len(node.regions) - 1
            if not is_last:
                selector = scope.lanes(node.operands[0])
                code.fork(
                    (selector if selector.dtype == BOOL else selector.equals(k)).ref, own, following
                )
                code.start(own)
            cases.append(self.arm(scope, node, region, mask))
            self.test_failures()
            blocks.append(code.block)
            code.jump(after)
            code.start(after if is_last else following)
        for result, numbers in zip(node.results, zip(*cases, strict=True), strict=True):
            scope.bind(result, lanes.merged(numbers, blocks))

    def needs_a_lane(self, region: ir.Region) -> bool:
        """Whether an arm must be skipped if no lane takes it, or is worth skipping."""
        nodes = list(region.walk())
        for node in nodes:
            if node.op.indexed or isinstance(node.op, ops.Loop):
                return True
            tested = node.operands[:1] if isinstance(node.op, ops.Check) else node.uses
            if node.op.effects and not self.divergence.varies(tested):
                return True
        return sum(map(scalar_cost, nodes)) > _WORTH_SKIPPING

    def blended_branch(self, scope: Scope, node: Node, mask: Mask) -> None:
        selector, edge = self.mask(scope, node.operands[0]), ops.boundary(node)
        if node.operands[0].dtype == BOOL:
            takers = [selector, ~selector]
        else:
            last = len(node.regions) - 1
            flags = [*map(selector.equals, range(last)), selector.is_outside(last)]
            takers = [each.cast("sext", self.mask_dtype) for each in flags]
        # An arm that is never skipped goes first, since then it gives the values to blend into.
        arms = [(self.needs_a_lane(r), r, own) for r, own in zip(node.regions, takers, strict=True)]
        arms.sort(key=lambda arm: arm[0])
        blended = [k for k, result in enumerate(node.results) if result in self.divergence.varying]
        values = [self.vector(scope, ir.Const(0, node.results[k].dtype)) for k in blended]

        def run(region: ir.Region, own: Lanes, active: Lanes, is_first: bool) -> list[Number]:
            new = self.arm(scope, node, region, Mask(active))
            if is_first:
                return [new[k] for k in blended]
            return [_blend(own, new[k], old) for k, old in zip(blended, values, strict=True)]

        for number, (may_skip, region, own) in enumerate(arms):
            active = own & mask.active
            if not may_skip:
                values = run(region, own, active, number == 0)
                continue
            self.test_failures()
            with self.code.when(self.any(active).ref) as blocks:
                new = run(region, own, active, number == 0)
                self.test_failures()
            values = [lanes.merged(pair, blocks) for pair in zip(values, new, strict=True)]
        found = dict(zip(blended, values, strict=True))
        for k, result in enumerate(node.results):
            scope.bind(result, found[k] if k in found else scope.number(edge.yields[0][k]))

    def loop(self, scope: Scope, node: Node, mask: Mask) -> None:
        around, diverges = self.waited, self.divergence.diverges(node)
        is_awaited = self.is_awaited(node, Mask(mask.active) if diverges else mask)
        if is_awaited and not around and not is_leaf(node):
            self.waited = self.code.reserve(8)
            self.code.store(0, self.waited)
        run = self.diverging_loop if diverges else self.uniform_loop
        trips, self.waited = run(scope, node, mask), around
        if around:
            lanes.store(lanes.load(self.code, INT64, around).parts[0] + trips, around)

    def is_awaited(self, loop: Node, mask: Mask) -> bool:
        """Whether it may be endless, while a lane outside it has a check to come."""
        original = self.form.origins.get(loop)
        may_be_long = original is not None and not is_brief(original)
        return may_be_long and not mask.is_whole and loop in self.form.before_checks

    def limit_waiting(self, loop: Node, mask: Mask, counter: Lanes) -> None:
        """Python would raise an earlier iteration's error before it came to an endless loop."""
        if self.waited and not is_leaf(loop):
            waited = lanes.load(self.code, INT64, self.waited).parts[0]
            waited = (mask.active.shuffle([0]) >= 0).choose(waited + 1, 0)
            lanes.store(waited, self.waited)
            self.give_up_if(waited > PATIENCE * _NESTED_PATIENCE)
        else:
            with self.code.rarely(((counter + 1) & (PATIENCE - 1)).equals(0).ref):
                self.give_up_if(mask.active.shuffle([0]) >= 0)

    def uniform_loop(self, scope: Scope, node: Node, mask: Mask) -> Lanes:
        """It gives the number of iterations, as `diverging_loop` does."""
        edge = ops.boundary(node)
        limit = scope.size(edge.extents[0]) if edge.extents else None

        def goes_on(counter: Lanes, *carries: Lanes) -> Lanes:
            tests = [*carries[: len(edge.controls)], *([] if limit is None else [counter < limit])]
            return reduce(operator.and_, tests)

        def iteration(counter: Lanes, *carries: Number) -> list[Number]:
            inner = self.iterate(scope, node, mask, counter, carries)
            following = (self.as_held_by(inner, c.param, c.yielded) for c in edge.carries)
            return [counter.binary("add nuw nsw", 1), *following]

        initial = [self.as_held_by(scope, c.param, c.initial) for c in edge.carries]
        trips, *finals = lanes.while_loop([self.live_bits.like(0), *initial], goes_on, iteration)
        for result, final in zip(node.results, finals, strict=True):
            scope.bind(result, final)
        return cast(Lanes, trips)

    def iterate(
        self, scope: Scope, node: Node, mask: Mask, counter: Lanes, carries: Sequence[Number]
    ) -> Scope:
        """One iteration of an inner loop. It gives the scope that has the yielded values."""
        inner, original = scope.nested(), self.form.origins.get(node)
        for param, value in zip(node.body.params, [counter, *carries], strict=True):
            inner.bind(param, value)
        if original is not None and not is_brief(original):
            self.frame.poll()
        if self.is_awaited(node, mask):
            self.limit_waiting(node, mask, counter)
        self.nodes(inner, node.body.nodes, mask)
        self.test_failures()
        return inner

    def diverging_loop(self, scope: Scope, node: Node, mask: Mask) -> Lanes:
        """A lane that has left goes on computing garbage, except in the values that are needed."""
        edge, varying = ops.boundary(node), self.divergence.varying
        carries, register = edge.carries, self.frame.unit.vector_bytes // self.mask_dtype.itemsize
        limit = scope.size(edge.extents[0]) if edge.extents else None
        needed = [c for c in carries if c.result in self.used]
        # A constant result only tells whether the lane has entered the loop.
        constant = [c for c in needed if isinstance(c.yielded, ir.Const)]
        separate = [c for c in needed if c.param not in varying and c not in constant]
        # Garbage would send elementary functions down their slow paths.
        is_fragile = any(scalar_cost(each) >= 16 for each in node.body.walk())

        def staying(inner: Scope, active: Lanes, counter: Lanes, going: Sequence[Operand]) -> Lanes:
            for flag in going[: len(edge.controls)]:
                active &= self.mask(inner, flag)
            if limit is not None and limit.count > 1:
                active &= (counter.spread(self.width) < limit).cast("sext", self.mask_dtype)
            return active

        # Each lane of `census` is minus the number of active lanes in that place of each register.
        def goes_on(counter: Lanes, _: Lanes, census: Lanes, *__: Number) -> Lanes:
            some = self.any(census)
            return some & (counter < limit) if limit is not None and limit.count == 1 else some

        def iteration(
            counter: Lanes, active: Lanes, census: Lanes, total: Lanes, *values: Number
        ) -> list[Number]:
            inner = self.iterate(scope, node, Mask(active), counter, values[: len(carries)])
            following: list[Number] = []
            for carry, old in zip([*carries, *separate], values, strict=True):
                if len(following) < len(carries) and carry.param not in varying:
                    following.append(inner.number(carry.yielded))
                    continue
                new = self.vector(inner, carry.yielded)
                keeps = carry in needed or (is_fragile and ir.is_inexact(carry.param))
                following.append(_blend(active, new, old) if keeps else new)
            counter = counter.binary("add nuw nsw", 1)
            active = staying(inner, active, counter, edge.yields[0])
            left = lanes.folded(active, operator.add, register)
            return [counter, active, left, total - census, *following]

        zero = self.live_bits.like(0)
        entering = staying(scope, mask.active, zero, edge.inputs)
        census = lanes.folded(entering, operator.add, register)
        initial = [self.as_held_by(scope, c.param, c.initial) for c in carries]
        initial += [self.vector(scope, c.initial) for c in separate]
        state = [zero, entering, census, census.like(0), *initial]
        trips, _, _, total, *finals = lanes.while_loop(state, goes_on, iteration)
        for carry, final in zip([*carries, *separate], finals, strict=True):
            scope.bind(carry.result, final)
        for carry in constant:
            entered = entering & masks.from_flags(trips > 0, self.mask_dtype, self.width)
            cases = (self.vector(scope, each) for each in (carry.yielded, carry.initial))
            scope.bind(carry.result, _blend(entered, *cases))
        busy = ufunc_formulas.convert(lanes.folded(total, operator.add, 1), INT64).parts[0]
        earlier = lanes.load(self.code, INT64, self.credit).parts[0]
        lanes.store(earlier + busy - trips * self.quorum, self.credit)
        return cast(Lanes, trips)


def _blend(mask: Lanes, if_set: Number, otherwise: Number) -> Number:
    if all(a.ref == b.ref for a, b in zip(if_set.parts, otherwise.parts, strict=True)):
        return if_set
    return ufunc_formulas.select(mask < 0, if_set, otherwise)
