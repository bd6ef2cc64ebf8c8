"""Joins additions into shifted windows of one array, which is what a stencil transposes to.

    a[:-2] += x; a[1:-1] += y; a[2:] += z

takes three passes over `a`. Where all the windows overlap it becomes one,

    a[2:-2] += x[2:] + y[1:-1] + z[:-2]

and each edge gets a small pass of its own, in which a term counts only inside its window.

In a time loop, a few values usually serve all the terms. Each is then written into a buffer with a
margin of -0.0, which is made once before the loop. One plain stencil covers the edges too.

In the IR, each addition is a *term* of this form, on the array that the one before it gives:

    %0: f64[5] = view %a[$0 + 1]
    %1: f64[5] = add %0, %y
    %b: f64[7] = update %a[$0 + 1], %1

A term may also subtract. If a vector has just been computed, as by `a = 2 * x`, that joins the
pass.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from qiln import analysis, ir, ops
from qiln.ir import ZERO, Builder, Const, Node, Operand, Program, Region, Shape, Size, Type, Var
from qiln.optimize.core import eliminate_dead_code

_LEAST_TERMS, _MOST_BUFFERS = 3, 3
_SUMS = ops.Ufunc("add"), ops.Ufunc("subtract")
_Box = Sequence[tuple[Size, Size]]
"""A start and a length for each axis."""
_Exposed = Callable[[], Set[Var]]
"""Finds the values of arguments that an error may follow. Few programs need to know."""


class _Term(NamedTuple):
    update: Node
    value: Operand
    shift: tuple[int, ...]
    """How far its window lies from that of the chain's first term."""
    function: str


def join_shifted_sums(program: Program) -> Program:
    body = _join(program.body, cache(partial(analysis.exposed_arrays, program)))
    return program if body is program.body else eliminate_dead_code(replace(program, body=body))


class _Buffer(NamedTuple):
    """A padded value, as a new carry of the loop."""

    param: Var
    yielded: Operand


def _join(region: Region, exposed: _Exposed, buffers: list[_Buffer] | None = None) -> Region:
    """The body of a loop adds to `buffers` what the loop must carry."""
    chains, builder = _chains(region, exposed), Builder()
    for node in region.nodes:
        builder.location = node.location
        terms = chains.get(node.results[0]) if node.results else None
        is_fresh = terms is not None and len(terms) > 1 and _is_fresh(region, terms)
        if terms is not None and len(terms) + is_fresh >= _LEAST_TERMS:
            if buffers is not None and not is_fresh and _is_worth_padding(terms, region):
                ops.define(builder, node.result, _padded_pass(builder, terms, buffers))
            else:
                ops.define(builder, node.result, _one_pass(builder, terms, is_fresh))
        elif analysis.is_declared_parallel(node):
            # The edges add zeros outside the windows, where another iteration may be writing.
            builder.block.nodes.append(node)
        else:
            added: list[_Buffer] | None = [] if isinstance(node.op, ops.Loop) else None
            regions = tuple(_join(inner, exposed, added) for inner in node.regions)
            node = node if regions == node.regions else node.replace(regions=regions)
            builder.block.nodes.append(_carrying(builder, node, added) if added else node)
    changed = tuple(builder.block.nodes) != region.nodes
    return builder.block.region(region.params, region.results) if changed else region


def _carrying(builder: Builder, loop: Node, buffers: Sequence[_Buffer]) -> Node:
    params, yields = zip(*buffers, strict=True)
    initial = [ops.full(builder, ops.negative_zero(p.dtype), p.shape) for p in params]
    body = Region([*loop.body.params, *params], loop.body.nodes, [*loop.body.results, *yields])
    results = [*loop.results, *(Var(param.type) for param in params)]
    return loop.replace(operands=[*loop.operands, *initial], results=results, regions=[body])


def _is_worth_padding(terms: Sequence[_Term], body: Region) -> bool:
    """Whether few values are added, and every iteration has the same windows."""
    update, shape = terms[0].update, terms[0].value.shape
    leaves = analysis.leaves_of([*update.sizes, *update.result.shape])
    values = {term.value for term in terms}
    is_fixed = leaves.isdisjoint(body.defines) and analysis.leaves_of(shape) <= leaves
    are_sums = all(term.function == "add" for term in terms)
    return is_fixed and are_sums and len(values) <= min(_MOST_BUFFERS, len(terms) - 1)


def _chains(region: Region, exposed: _Exposed) -> dict[Operand, list[_Term]]:
    """The longest chains of additions, by their last result. Nothing else uses a partial sum."""
    made = analysis.definitions(region.nodes)
    uses = Counter[Operand]([*(use for node in region.nodes for use in node.uses), *region.results])
    chains: dict[Operand, list[_Term]] = {}
    checked: set[Operand] = set()
    for node in region.nodes:
        if chains and analysis.may_raise(node):
            checked.update(chains)
        if (value := _added(node, made, uses)) is None:
            continue
        function = (
            "subtract"
            if value is not node.operands[1] and made[node.operands[1]].op.name == "subtract"
            else "add"
        )
        earlier, shift = chains.get(node.operands[0]), None
        # The two uses are the view and the update of this addition.
        if earlier and uses[node.operands[0]] == 2 and earlier[0].value.shape == value.shape:
            shift = _shift(earlier[0].update.sizes, node.sizes, len(value.shape))
        # Joining would move a write to an argument past a check.
        if shift is not None and node.operands[0] in checked and node.operands[0] in exposed():
            shift = None
        if earlier and shift is not None:
            chains[node.result] = [
                *chains.pop(node.operands[0]),
                _Term(node, value, shift, function),
            ]
        elif (shift := _shift(node.sizes, node.sizes, len(value.shape))) is not None:
            chains[node.result] = [_Term(node, value, shift, function)]
    return chains


def _is_fresh(region: Region, terms: Sequence[_Term]) -> bool:
    """Whether the terms cover a vector from its start, which one cheap op makes for them alone."""
    first, made = terms[0], analysis.definitions(region.nodes)
    base = first.update.operands[0]
    node, start = made.get(base), min(term.shift for term in terms)
    if node is None or len(base.shape) != 1 or not isinstance(node.op, ops.Ufunc):
        return False
    users = sum(base in each.uses for each in region.nodes) + (base in region.results)
    is_cheap = node.op.cost(node) == 1 and not any(o.shape and o in made for o in node.operands)
    return users == 2 and is_cheap and first.update.sizes[0] + start[0] == Size.of(ir.axis(0))


def _added(node: Node, made: dict[Operand, Node], uses: Counter[Operand]) -> Operand | None:
    """What an update adds to its window, if it is an addition of floats."""
    if not isinstance(node.op, ops.Update) or not node.operands[1].shape:
        return None
    base, value = node.operands
    # The first addition to an array of zeros is a plain update.
    filler = made[base].operands[0] if base in made and made[base].op == ops.Copy() else None
    if isinstance(filler, Const) and filler.value == 0:
        return value if ir.is_inexact(value) else None
    total = made.get(value)
    if total is None or total.op not in _SUMS or uses[value] > 1 or not ir.is_inexact(value):
        return None
    old, term = total.operands
    if old not in made or made[old].op != ops.View() or uses[old] > 1 or not term.shape:
        return None
    same = analysis.uncast(made[old].operands[0], made) is analysis.uncast(base, made)
    return term if same and made[old].sizes == node.sizes else None


def _shift(first: Shape, index: Shape, rank: int) -> tuple[int, ...] | None:
    """How far a window lies from the first, if both are slices with steps of 1."""
    origin, shifts = [ZERO] * rank, []
    for a, b in zip(first, index, strict=True):
        step, gap = a - ir.compose([a], origin)[0], (b - a).constant
        if (
            gap is None
            or (step != 0 and step not in ir.identity_index(rank))
            or (step == 0 and gap)
        ):
            return None
        if step != 0:
            shifts.append((step, gap))
    in_order = [step for step, _ in shifts] == list(ir.identity_index(rank))
    return tuple(gap for _, gap in shifts) if in_order else None


def _from_corner(terms: Sequence[_Term]) -> tuple[list[_Term], list[int], list[int]]:
    """The terms with shifts from the corner of the box that holds all the windows.

    It also gives that corner, and the greatest shift along each axis.
    """
    corner = [min(each) for each in zip(*(term.shift for term in terms), strict=True)]
    moved = [term._replace(shift=tuple(map(operator.sub, term.shift, corner))) for term in terms]
    return moved, corner, [max(each) for each in zip(*(t.shift for t in moved), strict=True)]


def _has_elements(window: Shape) -> Size:
    """1, or 0 if the windows are empty, and so need not lie in the array."""
    return ir.product(n - (n - 1).clamped() for n in window)


def _padded_pass(builder: Builder, terms: Sequence[_Term], buffers: list[_Buffer]) -> Operand:
    """Add up the terms over the whole box. Adding -0.0 changes no number, not even a zero."""
    total, window = terms[0].update.operands[0], terms[0].value.shape
    (terms, corner, spreads), axes = _from_corner(terms), ir.identity_index(len(window))
    inside, padded = tuple(map(operator.add, axes, spreads)), dict[Operand, Operand]()
    room = tuple(n.clamped() + 2 * spread for n, spread in zip(window, spreads, strict=True))
    for value in dict.fromkeys(term.value for term in terms):
        param = Var(Type(value.dtype, room), "padded")
        padded[value] = ops.update(builder, param, inside, value)
        buffers.append(_Buffer(param, padded[value]))
    first, *others = map(operator.add, window, spreads)
    box = (first * _has_elements(window), *others)
    index = ir.compose(terms[0].update.sizes, map(operator.add, axes, corner))
    value = ops.view(builder, total, index, box)
    for term in terms:
        part = ops.view(
            builder, padded[term.value], tuple(map(operator.sub, inside, term.shift)), box
        )
        value = ops.ufunc(builder, "add", value, part)
    return ops.update(builder, total, index, value)


def _one_pass(builder: Builder, terms: Sequence[_Term], is_fresh: bool) -> Operand:
    """Add up the terms. Positions count from the corner of the box that holds all the windows."""
    total, window = terms[0].update.operands[0], terms[0].value.shape
    # Each box reads a fresh vector for itself, so that it is never stored.
    base, total = total, ops.empty(builder, *total.type) if is_fresh else total
    terms, corner, spreads = _from_corner(terms)
    inner = [(Size.of(s), (n - s).clamped()) for n, s in zip(window, spreads, strict=True)]
    whole = [(ZERO, n + s) for n, s in zip(window, spreads, strict=True)]
    some = _has_elements(window)

    def add(total: Operand, box: _Box, chosen: Sequence[_Term], edge: int) -> Operand:
        """Add the terms over a box that lies in all windows along the axes before `edge`."""
        starts, shape = zip(*box, strict=True)
        position = list(map(operator.add, ir.identity_index(len(box)), starts))
        index = ir.compose(terms[0].update.sizes, map(operator.add, position, corner))
        guarded = [k for k in range(edge, len(box)) if spreads[k]]
        value = ops.view(builder, base if is_fresh else total, index, shape)
        for term in chosen:
            value = ops.ufunc(
                builder, term.function, value, _part(builder, term, position, shape, guarded)
            )
        return ops.update(builder, total, index, value)

    total = add(total, inner, terms, len(window))
    # Each axis has a low and a high edge. The terms with the opposite shift do not reach there.
    for k, (n, spread) in enumerate(zip(window, spreads, strict=True)):
        beyond = (n - spread).clamped()
        edges = (ZERO, Size.of(spread), spread), (beyond + spread, n - beyond, 0)
        for start, length, absent in edges if spread else ():
            box = [*inner[:k], (start, length * some), *whole[k + 1 :]]
            total = add(total, box, [term for term in terms if term.shift[k] != absent], k)
    if is_fresh:
        end = whole[0][1] * some
        total = add(total, [(end, base.shape[0] - end)], [], 1)
    return total


def _part(
    builder: Builder, term: _Term, position: Sequence[Size], shape: Shape, guarded: Sequence[int]
) -> Operand:
    """The term over a box, with zeros where that sticks out of its window along `guarded` axes."""
    value, index = term.value, [p - s for p, s in zip(position, term.shift, strict=True)]
    if not guarded:
        return ops.view(builder, value, tuple(index), shape)
    # Read the nearest element in the window, and use it only if the index did not have to move.
    moved = ZERO
    for k in guarded:
        below, above = (-index[k]).clamped(), (index[k] - value.shape[k] + 1).clamped()
        index[k], moved = index[k] + below - above, moved + below + above
    nearest = builder.emit(ops.Gather(), [value], Type(value.dtype, shape), index)
    distance = ops.size(builder, moved, shape)
    inside = ops.ufunc(builder, "equal", distance, Const(0, distance.dtype))
    # Adding -0.0 changes no number, not even the sign of a zero. Nor does subtracting 0.0.
    zero = ops.negative_zero(value.dtype) if term.function == "add" else Const(0, value.dtype)
    return ops.select(builder, inside, nearest, zero)
