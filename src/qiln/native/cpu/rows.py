"""The innermost loop of a kernel: whole vectors first, and then the elements that are left."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from qiln import ops
from qiln.ir import COMPLEX128, FLOAT64, DType, Operand, Size, Var, product
from qiln.native.cpu.schedule import Schedule
from qiln.native.cpu.scope import Scope
from qiln.native.llvm import Lanes, Number, lanes, ufunc_formulas


def total_dtype(output: ops.Output) -> DType:
    """Single-precision sums run in double precision, which makes their order harmless."""
    dtype = output.result.dtype
    if output.kind != "add" or dtype.kind not in "fc":
        return dtype
    return FLOAT64 if dtype.kind == "f" else COMPLEX128


class Row:
    """Making one emits all that is the same along the row, and `run` emits the loops.

    `arrays` has the address of each array. `total_at(k, position)` is the address of a running
    total, for a kernel that keeps those in memory.
    """

    def __init__(
        self,
        schedule: Schedule,
        scope: Scope,
        arrays: Mapping[Operand, str],
        total_at: Callable[[int, Lanes], str],
    ) -> None:
        self.schedule, self.scope, self.code = schedule, scope, scope.code
        self.arrays, self.total_at = arrays, total_at
        self.places: dict[Var, tuple[str, Size]] = {}
        """An access lies at its start, plus the part of its offset that moves along the row."""
        for node in schedule.body.nodes:
            if isinstance(node.op, ops.View):
                start = self.locate(node.result)
                if node.result not in schedule.varying:
                    scope.load(node.result, start)
            elif node.result not in schedule.varying:
                scope.compute(node)
        for output in schedule.outputs:
            if output not in schedule.reductions:
                self.locate(output.result)

    def locate(self, key: Var) -> str:
        array, offset = self.schedule.accesses[key]
        moving = Size({m: c for m, c in offset.terms if self.schedule.varies(m)})
        # The constant is added last, so that neighbouring accesses share the rest.
        fixed = self.scope.size(offset - moving - offset.offset)
        start = self.code.offset(self.code.offset(self.arrays[array], fixed.ref), offset.offset)
        self.places[key] = start, moving
        if (step := self.stretched_step(moving)) is not None:
            self.scope.size(step)  # Once, and not for each element.
        return start

    def stretched_step(self, moving: Size) -> Size | None:
        """The bytes between the elements of a row, if they are even and have stretch factors."""
        if not self.schedule.assumed or self.schedule.usual(moving) == moving:
            return None
        return self.schedule.even_step(moving)

    def run(self, begin: Lanes, end: Lanes, totals: Sequence[Number]) -> list[Number]:
        """The `totals` are the scalar loop's, and then the vector loop's if there is one."""
        width, overlaps = self.schedule.lanes, self.schedule.overlaps
        scalar = partial(self.elements, 1)
        if width == 1:
            return lanes.for_range(begin, end, 1, scalar, *totals)[1:]
        if overlaps:
            # The last vector is moved back to end with the row, if the row has room for one.
            final = end - width
            limit = (final < begin).choose(final, final + width)
        else:
            limit = end - (width - 1)
        if self.schedule.assumed:
            # If an axis stretches, the vector loop ends at once.
            is_usual = self.scope.size(product(map(Size.of, self.schedule.assumed))) > 0
            limit = is_usual.choose(limit, begin)

        def vector(counter: Lanes, *carried: Number) -> list[Number]:
            first = final.intrinsic("smin", counter) if overlaps else counter
            return self.elements(width, first, *carried)

        half = len(totals) // 2
        rest, *vectors = lanes.for_range(begin, limit, width, vector, *totals[half:])
        return lanes.for_range(rest, end, 1, scalar, *totals[:half])[1:] + vectors

    def elements(self, count: int, first: Lanes, *carried: Number) -> list[Number]:
        """One iteration, over `count` elements. It takes and gives the totals in registers."""
        schedule, code, scope = self.schedule, self.code, self.scope.nested()
        position, totals = first, list(carried)
        access = partial(self.access, scope, position, count)
        if count > 1 and schedule.counts:
            position = position.spread(count) + lanes.positions(code, count)
        scope.bind(schedule.inner, position)
        for node in schedule.body.nodes:
            if node.result in schedule.varying and isinstance(node.op, ops.View):
                scope.bind(node.result, access(node.result, None))
            elif node.result in schedule.varying:
                scope.compute(node)
        for output in schedule.outputs:
            value = lanes.spread(scope.number(output.value), count)
            if output not in schedule.reductions:
                access(output.result, value)
                continue
            k, dtype = schedule.reductions.index(output), total_dtype(output)
            value = ufunc_formulas.convert(value, dtype)
            if totals:
                totals[k] = ufunc_formulas.ufunc(output.kind, totals[k], value)
            else:
                place = self.total_at(k, first)
                total = lanes.load(code, dtype, place, count)
                lanes.store(ufunc_formulas.ufunc(output.kind, total, value), place)
        return totals

    def access(
        self, scope: Scope, first: Lanes, count: int, key: Var, value: Number | None
    ) -> Number:
        """Load `count` elements from the position `first` on, or store `value` there."""
        dtype, step = self.schedule.accesses[key].array.dtype, self.schedule.step(key)
        start, moving = self.places[key]
        if count > 1 and step not in (dtype.itemsize, -dtype.itemsize):
            offsets = scope.size(self.schedule.usual(moving)).spread(count)
            if value is None:
                return lanes.gather(dtype, start, offsets)
            lanes.scatter(value, start, offsets)
            return value
        # A vector that runs backwards starts at its last element, and has its lanes reversed.
        backward = count > 1 and step == -dtype.itemsize

        def ordered(number: Number) -> Number:
            order = range(count - 1, -1, -1)
            return lanes.join([p.shuffle(order) for p in number.parts]) if backward else number

        if count > 1 and step is not None:
            offset = (first + (count - 1) if backward else first) * step
        elif (stretched := self.stretched_step(moving)) is not None:
            offset = first * scope.size(stretched)
        else:
            offset = scope.size(moving)
        pointer = self.code.offset(start, offset.ref)
        if value is None:
            return ordered(lanes.load(self.code, dtype, pointer, count))
        lanes.store(ordered(value), pointer)
        return value
