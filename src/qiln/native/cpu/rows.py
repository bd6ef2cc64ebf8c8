"""The innermost loop of a kernel: whole vectors first, and then the elements that are left.

Where rows may be short, those are most of the work. A `RowGroup` then takes them a column at a
time, with one row in each lane.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle, islice

from qiln import ops
from qiln.ir import (
    BOOL,
    COMPLEX128,
    FLOAT64,
    INT64,
    INT64_MAX,
    ZERO,
    DType,
    Node,
    Operand,
    Size,
    Var,
    is_inexact,
    product,
)
from qiln.native.cpu.schedule import Schedule
from qiln.native.cpu.scope import Scope
from qiln.native.llvm import Code, Lanes, Number, lanes, ufunc_formulas

SEGMENT = 64
"""How many terms each lane of a sum takes before the sum is compensated."""
_FEW_ACCESSES = 5
"""With no more than these, a short row would spend much of its time on finding where it starts."""
Running = Sequence[Number]
"""A reduction's total so far. That of a position is the best value, and then where it lies."""


class Total:
    """The arithmetic of one reduction, on scalars or on lanes."""

    def __init__(self, kind: str, dtype: DType, widens: bool = True, of_loop: bool = False) -> None:
        self.kind, self.is_position = kind, kind in ops.POSITIONS
        self.of_loop = of_loop
        """NumPy's sum starts at 0.0, but that would change the -0.0 of a loop's sum."""
        self.is_compensated = kind == "add" and dtype in (FLOAT64, COMPLEX128) and not of_loop
        """NumPy sums pairwise, while a loop's own sum is only as accurate as Python's."""
        if widens and kind == "add" and dtype.kind in "fc":
            # Single-precision sums run in double precision, which makes their order harmless.
            dtype = FLOAT64 if dtype.kind == "f" else COMPLEX128
        self.dtypes = [dtype, INT64] if self.is_position else [dtype]

    @staticmethod
    def of(output: ops.Output, of_loop: bool = False) -> Total:
        return Total(output.kind, output.value.dtype, of_loop=of_loop)

    def start(self, code: Code, count: int, position: Lanes | None = None) -> Running:
        """If no value beats the identity, the first one equals it, and that is at `position`."""
        best = ops.identity(ops.POSITIONS.get(self.kind, self.kind), self.dtypes[0])
        if self.of_loop and self.kind == "add" and is_inexact(best):
            best = ops.negative_zero(best.dtype)
        first = lanes.literal(code, best.value, best.dtype)
        parts = [first, position or Lanes.of(code, INT64_MAX, INT64)][: len(self.dtypes)]
        return [lanes.spread(part, count) for part in parts]

    def beats(self, a: Lanes, b: Lanes) -> Lanes:
        """A NaN beats every number, but not another NaN."""
        if a.dtype.kind != "f":
            return a > b if self.kind == "argmax" else a < b
        order = "ugt" if self.kind == "argmax" else "ult"
        return a.let(f"fcmp {order} {a}, {b.ref}", BOOL) & b.equals(b)

    def merged(self, total: Running, other: Running, is_later: bool = True) -> Running:
        """If the other `is_later`, all of its positions come after those of the total."""
        if not self.is_position:
            return [ufunc_formulas.ufunc(self.kind, total[0], other[0])]
        best, place, value, position = (number.parts[0] for number in (*total, *other))
        wins = self.beats(value, best)
        if not is_later:
            wins |= ~self.beats(best, value) & (position < place)
        return [wins.choose(value, best), wins.choose(position, place)]

    def with_term(self, total: Running, value: Number, position: Number | None) -> Running:
        term = [ufunc_formulas.convert(value, self.dtypes[0])]
        if self.is_position and position is not None:
            term.append(lanes.spread(position, value.parts[0].count))
        return self.merged(total, term)

    def folded(self, vectors: Running) -> Running:
        """Combine the lanes."""
        while (count := vectors[0].parts[0].count) > 1:
            low, high = (
                [lanes.join([part.shuffle(half) for part in each.parts]) for each in vectors]
                for half in (range(count // 2), range(count // 2, count))
            )
            vectors = self.merged(low, high, is_later=False)
        return vectors

    def load(self, code: Code, places: Sequence[str], count: int = 1) -> Running:
        pairs = zip(self.dtypes, places, strict=True)
        return [lanes.load(code, dtype, place, count) for dtype, place in pairs]

    def store(self, total: Running, places: Sequence[str]) -> None:
        for number, place in zip(total, places, strict=True):
            lanes.store(number, place)

    def in_slot(self, code: Code, slot: str) -> list[str]:
        """The places of a chunk's partial result."""
        return [code.offset(slot, 8 * k) for k in range(len(self.dtypes))]


def split(totals: Sequence[Total], numbers: Sequence[Number]) -> list[Running]:
    """Loops carry the running totals as one flat list. This parts them again."""
    rest = iter(numbers)
    return [list(islice(rest, len(total.dtypes))) for total in totals]


def merged_totals(
    skipped: Sequence[Number], found: Sequence[Number], blocks: list[str]
) -> list[Number]:
    """Where the blocks meet, the totals from before some code or those that it has found."""
    return [lanes.merged(pair, blocks) for pair in zip(skipped, found, strict=True)]


def _sum_and_error(a: Number, b: Number) -> tuple[Number, Number]:
    """The rounded sum, and what rounding has lost. A sum that is not finite has lost nothing."""
    sums = [x + y for x, y in zip(a.parts, b.parts, strict=True)]
    triples = zip(sums, a.parts, b.parts, strict=True)
    errors = [(total - total).equals(0).choose(y - (total - x), 0) for total, x, y in triples]
    return lanes.join(sums), lanes.join(errors)


def in_segments(
    totals: Sequence[Total],
    extent: Size,
    span: tuple[Lanes, Lanes],
    run: Callable[..., list[Number]],
    running: Sequence[Number],
    length: int,
) -> list[Number]:
    """Run a reduced loop by `run(span, *running)`, with sums as accurate as pairwise ones.

    After each segment of this `length`, a sum moves into a high part, and goes on from the rounding
    error of that, as in Kahan's summation. So no term is ever added to a much larger total.
    """
    (begin, end), count = span, len(running)
    # There may be two sets of totals: those of the scalar loop, and those of the vector loop.
    wanted = cycle([total.is_compensated for total in totals for _ in total.dtypes])
    sums = [k for k in range(count) if next(wanted)]
    if not sums or (extent.constant or INT64_MAX) <= length:
        return run(span, *running)

    def segment(first: Lanes, *carried: Number) -> list[Number]:
        first = first.opaque()
        stop = (first + length).intrinsic("smin", end)
        found = [*run((first, stop), *carried[:count]), *carried[count:]]
        with end.code.when((stop < end).ref) as blocks:
            moved = list(found)
            for high, low in enumerate(sums, count):
                moved[high], moved[low] = _sum_and_error(found[high], found[low])
        return merged_totals(found, moved, blocks)

    zero = Lanes.of(end.code, 0, FLOAT64)
    zeros = [lanes.join([zero.spread(part.count) for part in running[k].parts]) for k in sums]
    _, *found = lanes.for_range(begin, end, length, segment, *running, *zeros)
    for high, low in enumerate(sums, count):
        found[low] = ufunc_formulas.ufunc("add", found[high], found[low])
    return found[:count]


def is_usual(schedule: Schedule, scope: Scope) -> Lanes:
    """Whether no axis stretches along the rows, so that vectors may run."""
    return scope.size(product(map(Size.of, schedule.assumed))) > 0


def is_across(schedule: Schedule) -> bool:
    """Whether the kernel reduces across its rows."""
    return bool(schedule.reductions) and schedule.inner not in schedule.reduced


def hides_rows(schedule: Schedule) -> bool:
    """Whether each row computes its addresses anew, which is much quicker to compile."""
    has_work = schedule.reductions or schedule.is_costly
    return bool(has_work) or len(schedule.accesses) > _FEW_ACCESSES


class Row:
    """Making one emits all that is the same along the row, and `run` emits the loops.

    `arrays` has the address of each array.
    """

    def __init__(
        self,
        schedule: Schedule,
        scope: Scope,
        arrays: Mapping[Operand, str],
    ) -> None:
        self.schedule, self.scope, self.code = schedule, scope, scope.code
        self.arrays = arrays
        self.totals = list(map(Total.of, schedule.reductions))
        self.starts: dict[tuple[Operand, str], str] = {}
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
        hides = hides_rows(self.schedule) and not is_across(self.schedule)
        if (array, fixed.ref) not in self.starts:
            start = self.code.offset(self.arrays[array], fixed.ref)
            if hides and start != self.arrays[array]:
                start = self.code.let(f"freeze ptr {start}")  # As in `Lanes.opaque`.
            self.starts[array, fixed.ref] = start
        start = self.code.offset(self.starts[array, fixed.ref], offset.offset)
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
            limit = is_usual(self.schedule, self.scope).choose(limit, begin)

        def vector(counter: Lanes, *carried: Number) -> list[Number]:
            first = final.intrinsic("smin", counter) if overlaps else counter
            return self.elements(width, first, *carried)

        def left_over(counter: Lanes, *carried: Number) -> list[Number]:
            return scalar(counter.opaque(), *carried)

        half = len(totals) // 2
        rest, *vectors = lanes.for_range(begin, limit, width, vector, *totals[half:])
        return lanes.for_range(rest, end, 1, left_over, *totals[:half])[1:] + vectors

    def vectors(self, begin: Lanes, end: Lanes, totals: Sequence[Number]) -> list[Number]:
        """The vector loop alone, over a whole number of vectors."""
        width, extent = self.schedule.lanes, self.schedule.extents[self.schedule.inner]

        def run(span: tuple[Lanes, Lanes], *carried: Number) -> list[Number]:
            return lanes.for_range(*span, width, partial(self.elements, width), *carried)[1:]

        return in_segments(self.totals, extent, (begin, end), run, totals, SEGMENT * width)

    def elements(self, count: int, first: Lanes, *carried: Number) -> list[Number]:
        """One iteration, over `count` elements. It takes and gives the totals in registers."""
        schedule, code, scope = self.schedule, self.code, self.scope.nested()
        position, running, totals = first, split(self.totals, carried), list[Number]()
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
            total = self.totals[k := schedule.reductions.index(output)]
            along = scope.number(*schedule.reduced) if total.is_position else None
            totals += total.with_term(running[k], value, along)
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


class RowGroup:
    """The rows from `first` on, one in each lane. Past the last of the `rows`, the first repeats.

    A repeated row stores the same values again, since all lanes load before any stores.
    """

    def __init__(
        self,
        schedule: Schedule,
        scope: Scope,
        arrays: Mapping[Operand, str],
        first: Lanes,
        rows: Lanes,
    ) -> None:
        self.schedule, self.scope, self.code, self.count = (
            schedule,
            scope,
            scope.code,
            schedule.group,
        )
        self.arrays, self.across = arrays, schedule.loops[-2]
        self.totals = list(map(Total.of, schedule.reductions))
        self.present = [rows > k for k in range(1, self.count)]
        self.distances: dict[Size, list[Lanes]] = {}
        """For each step between rows, how far the later lanes lie from the first."""
        self.places: dict[Var, tuple[str, Size, Size]] = {}
        """For each access, where it starts, its step between rows, and its step along them."""
        self.addresses = scope.nested()
        self.addresses.bind(self.across, first)
        self.addresses.bind(schedule.inner, scope.size(ZERO))
        if self.across in schedule.computed:
            own = lanes.positions(self.code, self.count)
            own = (own < rows.spread(self.count)).choose(own, 0)
            scope.bind(self.across, first.spread(self.count) + own)

    def locate(self, key: Var) -> None:
        array, offset = self.schedule.accesses[key]
        step, along = offset.coefficient(self.across), offset.coefficient(self.schedule.inner)
        rest = offset - along * Size.of(self.schedule.inner)
        start = self.code.offset(self.arrays[array], self.addresses.size(rest).ref)
        self.places[key] = start, step, along
        self.addresses.size(along)
        if step != 0 and step not in self.distances:
            each = self.addresses.size(step)
            self.distances[step] = [p.choose(each * k, 0) for k, p in enumerate(self.present, 1)]

    def pointers(self, key: Var, column: Lanes | None = None) -> list[str]:
        start, step, along = self.places[key]
        if column is not None:
            start = self.code.offset(start, (column * self.addresses.size(along)).ref)
        return [start, *(self.code.offset(start, d.ref) for d in self.distances.get(step, ()))]

    def compute(self, scope: Scope, node: Node, column: Lanes | None = None) -> None:
        if not isinstance(node.op, ops.View):
            return scope.compute(node)
        dtype, pointers = node.result.dtype, self.pointers(node.result, column)
        elements = [lanes.load(self.code, dtype, pointer) for pointer in pointers]
        return scope.bind(node.result, lanes.vector_of(elements))

    def store(self, key: Var, value: Number, column: Lanes | None = None) -> None:
        """Backwards, so that a row's own lane overwrites what its repeats have left."""
        value = lanes.spread(value, self.count)
        for lane, pointer in reversed(list(enumerate(self.pointers(key, column)))):
            lanes.store(lanes.join([part.shuffle([lane]) for part in value.parts]), pointer)

    def run(self, begin: Lanes, end: Lanes, totals: Sequence[Number]) -> None:
        """The columns from `begin` to `end`, of which there are some. It stores the totals."""
        schedule, nodes = self.schedule, self.schedule.body.nodes
        for node in nodes:
            if isinstance(node.op, ops.View):
                self.locate(node.result)
            if node.result not in schedule.varying:
                self.compute(self.scope, node)
        for output in schedule.outputs:
            self.locate(output.result)

        def column(position: Lanes, *carried: Number) -> list[Number]:
            scope, following = self.scope.nested(), list[Number]()
            position = position.opaque()
            scope.bind(schedule.inner, position)
            for node in nodes:
                if node.result in schedule.varying:
                    self.compute(scope, node, position)
            running = zip(self.totals, split(self.totals, carried), strict=True)
            for output in schedule.outputs:
                value = lanes.spread(scope.number(output.value), self.count)
                if output in schedule.reductions:
                    total, so_far = next(running)
                    following += total.with_term(so_far, value, position)
                else:
                    self.store(output.result, value, position)
            return following

        def columns(span: tuple[Lanes, Lanes], *carried: Number) -> list[Number]:
            return lanes.for_range(*span, 1, column, *carried)[1:]

        if schedule.lanes > 1:  # Less than a vector of each row is left.
            found = columns((begin, end), *totals)
        else:
            extent = schedule.extents[schedule.inner]
            found = in_segments(self.totals, extent, (begin, end), columns, totals, SEGMENT)
        for output, total in zip(schedule.reductions, split(self.totals, found), strict=True):
            self.store(output.result, ufunc_formulas.convert(total[-1], output.result.dtype))
