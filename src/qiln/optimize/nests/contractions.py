"""Finds the matrix products in three nested loops, in any order, and computes them as products.

    for i in 0..n:                                  for each strip of rows:
        for j in 0..i + 1:                              p = matmul a[strip, :], a[:strip's end, :].T
            s = 0.0                                     for i in strip:
            for k in 0..m:                  ->              for j in 0..i + 1:
                s = s + a[i, k] * a[j, k]                       s = 0.0
            c[i, j] = sqrt(s)                                   s = s + p[i, j]
                                                                c[i, j] = sqrt(s)

Only the summed loop goes, so whatever surrounds it needs no fission. The terms are the same
products as before, and only the order of their sum changes. The strips bound the memory of `p`, and
leave out most of what lies beyond a triangle. A total of -0.0 ends with the sign that the loop
would give it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from qiln import analysis, ir, ops
from qiln.analysis.nests import (
    For,
    Item,
    Meeting,
    Statement,
    conflicts,
    load,
    references,
    statements,
)
from qiln.ir import INDEX, Atom, Builder, Cloning, Const, Node, Operand, Size, Type, Var
from qiln.optimize.nests.interchange import extent_line, larger, where, widest
from qiln.optimize.nests.versions import AtLeast, Version, mean_extents
from qiln.optimize.nests.writer import copy_nodes, place

MIN_SIDE, MIN_DEPTH, MIN_WORK = 6, 4, 3000
"""The least rows and columns, terms of each sum, and multiplications that make a product."""
MIN_ROWS, TRIANGLE_ROWS, STRIP_ELEMENTS = 48, 96, 1 << 20
_MAX_TERMS = 4


class Axis(NamedTuple):
    """The iterations of a loop as the axis of an array, which may hold them last to first."""

    loop: For
    is_reversed: bool = False

    @property
    def length(self) -> Size:
        return (self.loop.stop - self.loop.start).clamped()

    def counter_at(self, position: Size) -> Size:
        return self.loop.stop - 1 - position if self.is_reversed else self.loop.start + position

    @property
    def position(self) -> Size:
        counter = Size.of(self.loop.counter)
        return self.loop.stop - 1 - counter if self.is_reversed else counter - self.loop.start


class _Term(NamedTuple):
    sign: int
    left: Operand
    right: Operand
    op: ops.MatMul

    def swapped(self) -> _Term:
        op = self.op if self.op.sparse is None else replace(self.op, sparse=1 - self.op.sparse)
        return _Term(self.sign, self.right, self.left, op)


class _Contraction(NamedTuple):
    """Each term's left factor moves with the `outer` loop, and its right one with the `inner`."""

    statement: Statement
    path: tuple[For, ...]
    outer: For
    inner: For
    summed: For
    terms: list[_Term]


def tabulated(builder: Builder, statement: Statement, value: Operand, axes: Sequence[Axis]) -> Var:
    """A new array of what one of the statement's values is at each position."""
    position, needed, names = [Var(INDEX, "i") for _ in axes], statement.sources([value]), Cloning()
    with builder.inside() as block:
        for axis, index in zip(axes, position, strict=True):
            place(names, builder, {axis.loop.counter: axis.counter_at(Size.of(index))})
        copy_nodes(names, builder, [n for n in statement.nodes if needed.intersection(n.results)])
    result = Var(Type(value.dtype, tuple(axis.length for axis in axes)))
    output = ops.Output(ops.NEW, names.operand(value), result)
    builder.add(ops.kernel_node(result.shape, position, block.nodes, [output], (), builder.here()))
    return result


def spans(node: Node, first: Var, second: Var) -> bool:
    """Whether a load reads another element for each pair of the two counters."""
    axes = [{k for k, size in enumerate(node.sizes) if c in size.leaves} for c in (first, second)]
    steps = (size.coefficient(c) for size in node.sizes for c in (first, second))
    return all(axes) and (axes[0] != axes[1] or any(step.constant is None for step in steps))


def _is_factor(statement: Statement, value: Operand, own: For, summed: For, other: For) -> bool:
    """Its table must be no larger than an array that it reads."""
    sources = statement.sources([value])
    loads = (node for node in statement.loads if node.result in sources)
    return other.counter not in sources and any(
        spans(n, own.counter, summed.counter) for n in loads
    )


def _operands(statement: Statement, value: Operand, function: str) -> Sequence[Operand]:
    """Empty unless the value is a result of this ufunc."""
    node = statement.definitions.get(value)
    return node.operands if node and node.op == ops.Ufunc(function) else ()


def _is_structural_zero(statement: Statement, test: Operand, value: Operand) -> bool:
    """Whether the test is what `is_structural_zero` of the value is lowered to."""
    match _operands(statement, test, "equal"):
        case [bits, Const() as pattern] if node := statement.definitions.get(bits):
            is_cast = isinstance(node.op, ops.Bitcast) and node.operands == (value,)
            return (
                is_cast
                and pattern.value.tobytes() == ops.negative_zero(value.dtype).value.tobytes()
            )
    return False


def _term(statement: Statement, sign: int, value: Operand) -> _Term | None:
    """A product, or a gradient's product in which one factor's structural zeros add nothing."""
    node, zero = statement.definitions.get(value), Const(0, value.dtype)
    if not node or not isinstance(node.op, ops.Select):
        factors = _operands(statement, value, "multiply")
        return _Term(sign, factors[0], factors[1], ops.MatMul(tiled=True)) if factors else None
    test, filling, value = node.operands
    # Where -0.0 marks the structural zeros of the sum too, each other term has 0.0 added to it.
    encodes = filling == ops.negative_zero(value.dtype)
    if encodes and sign > 0 and (added := _operands(statement, value, "add"))[1:] == (zero,):
        value = added[0]
    elif filling != zero:
        return None
    factors = _operands(statement, value, "multiply")
    sparse = (k for k, each in enumerate(factors) if _is_structural_zero(statement, test, each))
    return next(
        (_Term(sign, factors[0], factors[1], ops.MatMul(k, encodes, tiled=True)) for k in sparse),
        None,
    )


def _contraction(root: For, statement: Statement, path: tuple[For, ...]) -> _Contraction | None:
    if len(path) != 3 or statement.array.dtype.kind != "f" or statement.guards:
        return None
    if not 0 < len(statement.terms) <= _MAX_TERMS or any(n.regions for n in statement.nodes):
        return None
    indexed = statement.sources(analysis.leaves_of(statement.index))
    if (summed := next((loop for loop in path[::-1] if loop.counter not in indexed), None)) is None:
        return None
    outer, inner = kept = [loop for loop in path if loop is not summed]
    is_tied = any(summed.moves_with(k.counter) or k.moves_with(summed.counter) for k in kept)
    if is_tied or extent_line(inner, outer) is None:
        return None

    def fits(term: _Term) -> bool:
        has_left = _is_factor(statement, term.left, outer, summed, inner)
        return has_left and _is_factor(statement, term.right, inner, summed, outer)

    given = filter(None, (_term(statement, *each) for each in statement.terms))
    terms = [each for term in given for each in (term, term.swapped()) if fits(each)]
    found = _Contraction(statement, path, outer, inner, summed, terms)
    return found if len(terms) == len(statement.terms) and _may_run_early(root, found) else None


def _may_run_early(root: For, found: _Contraction) -> bool:
    """Nothing may write a factor before it is read, or see a sum before it is complete."""
    statement, refs = found.statement, references([root])
    factors = [ref for ref in refs if ref.statement is statement and not ref.is_total]
    for read, write in conflicts(factors, refs):
        meeting, common = Meeting(write, read), [a for a in read.loops if a in write.loops]
        if any(
            meeting.is_possible(meeting.gap(c) - 1, same=common[:k]) for k, c in enumerate(common)
        ):
            return False
        if write.position < read.position and meeting.is_possible(same=common):
            return False
    inside = references([found.summed])
    totals = [ref for ref in inside if ref.statement is statement and ref.writes]
    return not any(Meeting(a, b).is_possible() for a, b in conflicts(totals, inside, True))


def _axis(loop: For, statement: Statement) -> Axis:
    """The direction that walks memory forwards. A gradient's loops run backwards."""
    steps = (size.coefficient(loop.counter) for node in statement.loads for size in node.sizes)
    return Axis(loop, next((step.constant < 0 for step in steps if step.constant), False))


def _matrix(builder: Builder, statement: Statement, value: Operand, *axes: Axis) -> Operand:
    node = statement.definitions[value]
    if isinstance(node.op, ops.View) and statement.definitions.keys().isdisjoint(node.uses):
        pairs = zip(axes, ir.identity_index(2), strict=True)
        moved: dict[Atom, Size] = {axis.loop.counter: axis.counter_at(at) for axis, at in pairs}
        if ir.is_affine(index := tuple(size.substitute(moved) for size in node.sizes)):
            shape = tuple(axis.length for axis in axes)
            return builder.emit(ops.View(), node.operands, Type(value.dtype, shape), index)
    return tabulated(builder, statement, value, axes)


def _as_addition(statement: Statement, term: _Term) -> tuple[Statement, _Term]:
    """Negate a factor, since `-0.0 - x - y` and `-0.0 - (x + y)` can be zeros of opposite signs."""
    left = Var(term.left.type)
    negation = Node(ops.Ufunc("negative"), [term.left], [left], location=statement.location)
    return replace(statement, nodes=(*statement.nodes, negation)), term._replace(sign=1, left=left)


def _with_products(builder: Builder, found: _Contraction, strip: For) -> Statement:
    """Emit the products for one strip, and give the statement that adds their elements."""
    statement, inner = found.statement, found.inner
    line = extent_line(inner, strip)
    assert line is not None
    # A factor's index need not be valid in a row whose inner loop is empty.
    rows = where(strip, inner.extent - 1) if line.step != 0 else strip
    loops = rows, found.summed, widest(inner, strip, line)
    first, summed, last = (_axis(loop, statement) for loop in loops)
    # The product's rows should lie as those of the array that takes it.
    own = statement.index[: len(statement.array.shape)]
    is_transposed = bool(own) and own[-1].coefficient(strip.counter) in (1, -1)
    if is_transposed:
        first, last = last, first
    builder.location = statement.location
    total = next(node for node in statement.loads if statement.is_own_element(node))
    needed = statement.sources([total.result])
    nodes, value = [n for n in statement.nodes if needed.intersection(n.results)], total.result
    for term in found.terms:
        if term.sign < 0 and term.op.keeps_sign:
            statement, term = _as_addition(statement, term)
        term = term.swapped() if is_transposed else term
        left = _matrix(builder, statement, term.left, first, summed)
        product = term.op.emit(builder, left, _matrix(builder, statement, term.right, summed, last))
        element, op = Var(value.type), ops.Ufunc("add" if term.sign > 0 else "subtract")
        nodes.append(load(product, (first.position, last.position), element))
        nodes.append(Node(op, [value, element], [Var(value.type)], location=builder.here()))
        value = nodes[-1].result
    return replace(statement, value=value, nodes=tuple(nodes))


def _replaced(
    items: Iterable[Item], new: dict[Statement, tuple[For, Statement | None]]
) -> list[Item]:
    """Take each of these statements out of its summed loop, and put the new one before that."""
    result: list[Item] = []
    for item in items:
        if isinstance(item, For):
            for old, path in statements([item]):
                if old in new and new[old][0] is item and (moved := new[old][1]):
                    result.append(_wrapped(moved, path[1:]))
            if body := _replaced(item.body, new):
                result.append(replace(item, body=tuple(body)))
        elif item not in new:
            result.append(item)
    return result


def _wrapped(item: Item, path: Sequence[For]) -> Item:
    for loop in reversed(path):
        item = replace(loop, body=(item,))
    return item


def _in_strips(version: Version, outer: For, found: Sequence[_Contraction]) -> For:
    """The outer loop in strips, each after its products."""
    if any(each.inner.moves_with(outer.counter) for each in found):
        most = Size.of(TRIANGLE_ROWS)
    else:
        columns = sum((each.inner.stop - each.inner.start for each in found), ir.ZERO)
        most = larger(Size.of(STRIP_ELEMENTS) // columns, Size.of(MIN_ROWS))
    strips = version.cut(outer, version.cut_evenly(outer, most, 1))
    (strip,), builder = strips.body, Builder()
    assert isinstance(strip, For)
    new = {each.statement: (each.summed, _with_products(builder, each, strip)) for each in found}
    if found[0].summed is found[0].path[0]:
        body = [_wrapped(new[found[0].statement][1], [strip, found[0].inner])]
    else:
        body = _replaced([strip], dict(new))
    return replace(strips, body=(*builder.block.nodes, *body))


def raise_products(root: For) -> Version | None:
    """The nest without the contractions whose three loops start at its root, if it has any."""
    version, found = Version(), []
    for statement, path in statements([root]):
        if each := _contraction(root, statement, path):
            extents = dict(zip(path, mean_extents(path), strict=True))
            tests = [
                AtLeast.of([extents[each.outer]], MIN_SIDE),
                AtLeast.of([extents[each.inner]], MIN_SIDE),
                AtLeast.of([extents[each.summed]], MIN_DEPTH),
                AtLeast.of(extents.values(), MIN_WORK),
            ]
            if all(test.outcome is not False for test in tests):
                found.append(each)
                version.tests += tests
                version.long.update([each.outer.counter, each.inner.counter])
                version.remark(statement, "the sum runs as a matrix product")
    # A sum over the root itself gets a nest of its own, before all that stays in the root.
    apart = [each for each in found if each.summed is root]
    version.items += [_in_strips(version, each.outer, [each]) for each in apart]
    within = [each for each in found if each.summed is not root]
    gone: dict[Statement, tuple[For, Statement | None]] = {e.statement: (root, None) for e in apart}
    if within:
        rest = _in_strips(version, root, within)
        version.items += _replaced([rest], gone)
    else:
        version.items += _replaced([root], gone)
    return version if found else None
