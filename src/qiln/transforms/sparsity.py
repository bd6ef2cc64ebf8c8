"""Keeps the zeros that come from a derivative's structure at zero, whatever they are multiplied by.

The other side of a `where`, an element that is overwritten and one that is never read have a
cotangent of zero, and a constant has such a tangent. These *structural* zeros must not meet an
infinite slope as `0 * inf`. A zero that is merely computed must, or the derivative would be wrong.

    %c = select %positive, %seed, 0.0           %c = select %positive, %seed, 0.0
    %dx = divide %c, %twice_root         ->     %0 = divide %c, %twice_root
                                                %dx = select %positive, %0, 0.0

Along elementwise ops, a mask says where the structural zeros are. In memory, and so through
indexing, loops and branches, they are -0.0, and computed zeros are +0.0. Addition keeps that
encoding by itself, since a sum is -0.0 only if both terms are. Only values that may have structural
zeros, and that go on to be multiplied, are touched.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial, reduce

import numpy as np

from qiln import ops
from qiln.analysis import Dataflow, positions_in
from qiln.ir import FALSE, TRUE, Builder, Const, Node, Operand, Var, is_inexact, walk
from qiln.ops import Tangent

_MOVES = (
    ops.View | ops.Gather | ops.Reshape | ops.Copy | ops.Update | ops.Concatenate | ops.Resize
) | (ops.Scatter | ops.Accumulate)
_SUMS = ("add", "subtract", "complex")


class _Role(Enum):
    """What an op does to the structural zeros of its linear operands."""

    MOVES = auto()
    """It only moves or adds up elements, and so keeps the encoding."""
    MAPS = auto()
    """It works element by element."""
    MIXES = auto()
    """Each element of the result comes from a whole row or column."""
    HIDES = auto()
    """Nothing is known, so the result has none."""


def keeping_structural_zeros(
    builder: Builder,
    given: Sequence[Operand],
    derivative: Callable[[Builder, list[Operand]], Sequence[Tangent]],
) -> list[Tangent]:
    """Emit what `derivative` emits for these tangents or cotangents, and give its results."""
    scratch, seeds = Builder(builder.here()), [Var(value.type) for value in given]
    results = derivative(scratch, [*seeds])
    # Each seed has a variable of its own, since the same value may also be a primal.
    for seed, value in zip(seeds, given, strict=True):
        ops.define(builder, seed, value)
    analysis = _Analysis(scratch.block.nodes, seeds)
    _Masking(builder, analysis).nodes(scratch.block.nodes)
    signed = analysis.signed()
    return [_unsigned(builder, r) if r and r in signed else r for r in results]


def _unsigned(builder: Builder, value: Operand) -> Operand:
    """Adding +0.0 turns -0.0 into +0.0, and changes nothing else."""
    return ops.ufunc(builder, "add", value, Const(0, value.dtype))


class _Analysis:
    """Finds the `sparse` values, which may have structural zeros and go on to be multiplied.

    The `encoded` values are those that hold their structural zeros as -0.0.
    """

    def __init__(self, nodes: Sequence[Node], seeds: Sequence[Var]) -> None:
        flow = self.flow = Dataflow(nodes, derivatives=True)
        self.linear = flow.after(seeds)
        self.zeros: set[Operand] = set()
        """The arrays that are known to be all zeros, and are not linear values themselves."""
        self.roles: dict[Node, _Role] = {}
        sources: set[Var] = set()
        multiplied: list[Operand] = []
        hidden: set[Var] = set()
        sums: dict[Var, list[Operand]] = {}
        for node in walk(nodes):
            if isinstance(node.op, ops.ControlFlow):
                continue
            values = list(filter(is_inexact, node.operands))
            if self.linear.isdisjoint(node.results):
                if isinstance(node.op, _MOVES) and all(map(self.is_zero, values)):
                    self.zeros.update(node.results)
                continue
            role = self.roles[node] = self._role(node)
            if role is _Role.HIDES:
                hidden.update(node.results)
                continue
            if _multiplies(node):
                multiplied += [value for value in values if value in self.linear]
            elif any(map(self.is_zero, values)):
                # Structural zeros begin where a linear op takes in a constant zero.
                sources.add(node.result)
            if node.op.name in _SUMS:
                sums[node.result] = [value for value in values if not self.is_zero(value)]
        for value, receiver in flow.crossings:
            if receiver in self.linear and self.is_zero(value):
                sources.add(receiver)
        # A sum has a structural zero only where all of its terms have one.
        self.sparse = flow.after(sources.difference(sums), hidden, sums)
        needed = flow.before(multiplied, hidden)
        self.sparse &= needed
        # A running total stays encoded even if it is dense, so it is written back as it is.
        self.encoded = self.sparse | {
            node.result
            for node in self.roles
            if node.op.name == "add"
            and node.result in needed
            and not self.sparse.isdisjoint(node.operands)
        }

    def is_zero(self, value: Operand) -> bool:
        return value.value == 0 if isinstance(value, Const) else value in self.zeros

    def _role(self, node: Node) -> _Role:
        op = node.op
        flags = [operand in self.linear for operand in node.operands]
        if not isinstance(op, ops.Linear) or not op.is_linear(node, flags):
            return _Role.HIDES
        if isinstance(op, _MOVES):
            return _Role.MOVES
        if isinstance(op, ops.Elementwise):
            return _Role.MAPS
        mixes = isinstance(op, ops.Reduce | ops.MatMul | ops.UfuncLoop | ops.Resolvent)
        return _Role.MIXES if mixes else _Role.HIDES

    def signed(self) -> set[Var]:
        """The values that may show a -0.0 of the encoding."""
        ends = {
            result
            for node, role in self.roles.items()
            if role is not _Role.MOVES and node.op.name not in ("add", "select")
            for result in node.results
        }
        return self.flow.after(self.encoded, ends)


def _multiplies(node: Node) -> bool:
    """Whether a linear node may turn a zero into NaN, by an infinite or unknown factor."""
    if node.op.name in ("multiply", "divide"):
        factors = [operand.value for operand in node.operands if isinstance(operand, Const)]
        return not (factors and np.isfinite(factors[0]) and factors[0] != 0)
    return isinstance(node.op, ops.MatMul | ops.UfuncLoop | ops.Resolvent)


class _Masking:
    """Emits the nodes with masks. Each variable keeps its value, so any other op may read it."""

    def __init__(self, builder: Builder, analysis: _Analysis) -> None:
        self.builder, self.analysis = builder, analysis
        self.masked: dict[Operand, tuple[Operand, Operand]] = {}
        """For a result, its value before masking and its mask. A chain of ops masks only once."""
        self.boundaries = ops.Boundaries()

    def nodes(self, nodes: Sequence[Node]) -> None:
        analysis, builder = self.analysis, self.builder
        for node in nodes:
            builder.location = node.location
            role = analysis.roles.get(node, _Role.HIDES)
            if isinstance(node.op, ops.ControlFlow) and analysis.sparse:
                self.control(node)
            elif role is _Role.HIDES or not self.is_affected(node):
                builder.keep(node)
            elif role is _Role.MOVES or self.is_plain_sum(node):
                builder.keep(node.replace(operands=list(map(self.encode, node.operands))))
            elif role is _Role.MAPS:
                self.elementwise(node)
            else:
                self.mixing(node)

    def is_affected(self, node: Node) -> bool:
        analysis = self.analysis
        return node.results[0] in analysis.encoded or (
            _multiplies(node) and not analysis.sparse.isdisjoint(node.operands)
        )

    def is_plain_sum(self, node: Node) -> bool:
        """Whether it adds terms that share no mask. The encoding then does the work."""
        masks = {self.masked.get(operand, (None, None))[1] for operand in node.operands}
        return node.op.name == "add" and (len(masks) > 1 or None in masks)

    def encode(self, value: Operand) -> Operand:
        """The value with -0.0 for its structural zeros, and +0.0 for its other zeros."""
        if not is_inexact(value) or value in self.analysis.encoded:
            return value
        if self.analysis.is_zero(value):
            return ops.full(self.builder, ops.negative_zero(value.dtype), value.shape)
        return _unsigned(self.builder, value)

    def with_mask(self, value: Operand) -> tuple[Operand, Operand]:
        """A value that is correct outside the structural zeros, and the mask of those zeros."""
        if value in self.masked:
            return self.masked[value]
        if value in self.analysis.sparse:
            return value, ops.is_structural_zero(self.builder, value)
        return value, TRUE if self.analysis.is_zero(value) else FALSE

    def define_masked(self, result: Var, value: Operand, mask: Operand) -> None:
        """Define `result` as zero under the mask, and as `value` elsewhere."""
        builder, zero = self.builder, Const(0, result.dtype)
        if result in self.analysis.encoded:
            self.masked[result] = value, mask
            value, zero = _unsigned(builder, value), ops.negative_zero(result.dtype)
        builder.keep(Node(ops.Select(), [mask, zero, value], [result], location=builder.here()))

    def emit_with(self, node: Node, operands: Sequence[Operand]) -> Operand:
        """The node's first result for other operands. The others keep their variables."""
        value = Var(node.results[0].type)
        self.builder.keep(node.replace(operands=operands, results=[value, *node.results[1:]]))
        return value

    def elementwise(self, node: Node) -> None:
        builder, operands = self.builder, list(node.operands)
        if isinstance(node.op, ops.Select):
            operands[1:], masks = zip(*map(self.with_mask, operands[1:]), strict=True)
            mask = ops.select(builder, operands[0], *masks)
        elif node.op.name in _SUMS:
            values, masks = zip(*map(self.with_mask, operands), strict=True)
            distinct = list(dict.fromkeys(mask for mask in masks if mask != TRUE))
            # Under different masks, the terms need their zeros in place.
            operands = list(values) if len(distinct) == 1 else operands
            mask = reduce(partial(ops.ufunc, builder, "bitwise_and"), distinct or [TRUE])
        else:
            k = next(k for k, operand in enumerate(operands) if operand in self.analysis.linear)
            operands[k], mask = self.with_mask(operands[k])
        self.define_masked(node.result, self.emit_with(node, operands), mask)

    def mixing(self, node: Node) -> None:
        """An element of the result is a structural zero if all that it is made from are."""
        builder, op, result = self.builder, node.op, node.results[0]
        k = next(k for k, operand in enumerate(node.operands) if operand in self.analysis.linear)
        if isinstance(op, ops.MatMul) and node.operands[k] in self.analysis.encoded:
            # A product is told which operand is encoded, and handles its zeros itself.
            builder.keep(node.replace(op=ops.MatMul(k, result in self.analysis.encoded)))
            return
        value, mask = self.emit_with(node, node.operands), self.with_mask(node.operands[k])[1]
        if mask.shape and isinstance(op, ops.Reduce):
            mask = ops.reduce(builder, "bitwise_and", mask, op.axes)
        elif mask.shape:
            # A system's right-hand sides are the columns of a stack of matrices.
            whole = ops.Term(builder, mask).reduce("bitwise_and", 1)
            mask = whole.repeated([1], result.shape).operand
        self.define_masked(result, value, mask)

    def control(self, node: Node) -> None:
        builder, edge = self.builder, self.boundaries.of(node)
        operands, regions = self.passed(node.operands, edge.params), []
        for region in node.regions:
            with builder.inside() as block:
                self.nodes(region.nodes)
                yields = self.passed(region.results, edge.receivers)
                regions.append(block.region(region.params, yields))
        builder.keep(node.replace(operands=operands, regions=regions))

    def passed(self, values: Sequence[Operand], receivers: Sequence[Var]) -> list[Operand]:
        """Encode what goes to a sparse variable. A branch's selector has no receiver."""
        found = list(values)
        for k in positions_in(receivers, self.analysis.sparse):
            found[k] = self.encode(found[k])
        return found
