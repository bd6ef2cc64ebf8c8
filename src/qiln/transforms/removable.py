"""Derivatives at the singularities of a root that the code around it removes.

`norm(x)` has no second derivative at zero, but `norm(x) ** 2` has all of them. The square of a root
keeps its value, and takes the tangent of the sum of squares:

    %r = magnitude %s
    %y = multiply %r, %r        ->      %dy = %ds

The distance from a point to itself is constant, though the root has no slope there. So where a
difference on its way to a root reads one element twice, its tangent is a structural zero:

    %d = subtract %x[$0], %x[$1]    ->      %dd = select ($0 == $1), 0.0, (%dx[$0] - %dx[$1])
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, reduce

from qiln import ops
from qiln.analysis import Dataflow
from qiln.ir import (
    ONE,
    ZERO,
    Builder,
    Const,
    Node,
    Operand,
    Region,
    Shape,
    Size,
    Var,
    compose,
    identity_index,
)
from qiln.ops import Term

_DEPTH = 5
"""How many scalings and views may lie between a root and its square."""
_KEEP_VALUES = ops.View | ops.Reshape | ops.Copy | ops.Convert


def _is_root(node: Node) -> bool:
    if node.op.name == "absolute":
        return node.operands[0].dtype.kind == "c"
    return node.op.name in ("magnitude", "sqrt", "hypot") and node.result.dtype.kind == "f"


class Roots:
    """The roots among some nodes, and what leads to them and follows from them."""

    def __init__(self, nodes: Sequence[Node], flow: Dataflow) -> None:
        self.flow = flow
        self.definitions: dict[Operand, Node] = {}
        self.homes: dict[Operand, int] = {}
        """Which region defines each value. A square is not followed out of a loop's body."""
        self.roots: list[Node] = []
        self.powers: list[Node] = []
        self.squares: set[Operand] = set()
        """The values that have a smooth form, and so are no multiples of a root."""
        top = Region((), nodes, ())
        for home, region in enumerate([top, *(r for node in top.walk() for r in node.regions)]):
            for node in region.nodes:
                if len(node.results) == 1:
                    self.definitions[node.result], self.homes[node.result] = node, home
                    self.roots += [node] if _is_root(node) else []
                    self.powers += [node] if node.op.name == "power" else []

    def smooth_form(self, builder: Builder, node: Node) -> Operand | None:
        """For an even power of a root: the same value, computed without that root."""
        if not self.roots or node.op.name not in ("multiply", "power"):
            return None
        found = self._smooth_form(builder, node)
        self.squares.update(node.results if found else ())
        return found

    def _smooth_form(self, builder: Builder, node: Node) -> Operand | None:
        (first, second), home = node.operands, self.homes[node.result]
        if node.op.name == "power":
            half = second.value.real / 2 if isinstance(second, Const) else 0
            square = self._square(builder, first, home) if half > 0 and half % 1 == 0 else None
            return square.power(half).operand if square else None
        for root, other in ((first, second), (second, first)):
            square = self._square(builder, root, home)
            if square and (product := self._replaced(builder, other, root, square)):
                return product.operand
        return None

    def _square(self, builder: Builder, x: Operand, home: int, depth: int = _DEPTH) -> Term | None:
        """`x * x` without a root, if `x` is a multiple of one."""
        if not depth or self.homes.get(x) != home or x in self.squares or x.dtype.kind != "f":
            return None
        node = self.definitions[x]
        name, terms = node.op.name, [Term(builder, operand) for operand in node.operands]

        def square(k: int) -> Term | None:
            return self._square(builder, node.operands[k], home, depth - 1)

        if _is_root(node):
            if name == "absolute":
                return terms[0].real * terms[0].real + terms[0].imag * terms[0].imag
            if name == "hypot":
                first, second = (square(k) or terms[k] * terms[k] for k in range(2))
                return first + second
            return terms[0]
        if name == "multiply" and (inner := square(1)):
            return inner * terms[0] * terms[0]
        scales = name in ("multiply", "divide", "negative")
        if not (scales or isinstance(node.op, _KEEP_VALUES)) or not (inner := square(0)):
            return None
        if not scales:
            return inner.of(builder.emit(node.op, [inner.operand], x.type, node.sizes))
        # Twice by the factor, since its own square may overflow.
        return reduce(lambda total, factor: total.apply(name, total, factor), terms[1:] * 2, inner)

    def _replaced(
        self, builder: Builder, x: Operand, factor: Operand, by: Term, depth: int = _DEPTH
    ) -> Term | None:
        """The product `x` with one of its factors replaced, if it has that factor."""
        if x is factor:
            return by
        node = self.definitions.get(x)
        if not depth or node is None or node.op.name not in ("multiply", "divide", "negative"):
            return None
        for k in range(2 if node.op.name == "multiply" else 1):
            if inner := self._replaced(builder, node.operands[k], factor, by, depth - 1):
                terms = [Term(builder, operand) for operand in node.operands]
                return inner.apply(node.op.name, *terms[:k], inner, *terms[k + 1 :])
        return None

    @cached_property
    def _under_a_root(self) -> set[Var]:
        """A power may be a root too, unless its exponent is known to be whole."""
        powers = [
            node
            for node in self.powers
            if not isinstance(node.operands[1], Const) or node.operands[1].value.real % 1
        ]
        return self.flow.before(o for node in (*self.roots, *powers) for o in node.operands)

    def cancels(self, builder: Builder, node: Node) -> Operand | None:
        """For a difference under a root: where it subtracts an element from itself."""
        if node.op.name != "subtract" or node.result not in self._under_a_root:
            return None
        whole = identity_index(len(node.result.shape))
        gaps = self._gaps(node.operands[0], whole, node.operands[1], whole)
        if gaps is None or any(gap.constant for gap in gaps):
            return None
        sizes = [Term(builder, ops.size(builder, g, node.result.shape)) for g in gaps or [ZERO]]
        return reduce(lambda a, b: a.bitwise_and(b), [size.equal(0) for size in sizes]).operand

    def _gaps(
        self, a: Operand, i: Shape, b: Operand, j: Shape, depth: int = 2
    ) -> list[Size] | None:
        """Differences of indices that, where all are zero, make `a[i]` and `b[j]` one number."""
        (a, i), (b, j) = self._window(a, i[: len(a.shape)]), self._window(b, j[: len(b.shape)])
        if a == b:
            return [p - q for p, q in zip(i, j, strict=True) if p != q]
        left, right, found = self.definitions.get(a), self.definitions.get(b), []
        if not (
            depth and left and right and left.op == right.op and isinstance(left.op, ops.Ufunc)
        ):
            return None
        for p, q in zip(left.operands, right.operands, strict=True):
            if (gaps := self._gaps(p, i, q, j, depth - 1)) is None:
                return None
            found += gaps
        return found

    def _window(self, value: Operand, index: Shape) -> tuple[Operand, Shape]:
        """The array that an element of a value comes from, and its index there."""
        while (node := self.definitions.get(value)) and isinstance(node.op, _KEEP_VALUES):
            (source,) = node.operands
            if isinstance(node.op, ops.View):
                index = compose(node.sizes, index)
            elif source.shape != value.shape and source.shape:
                long = [(i, n) for i, n in zip(index, value.shape, strict=True) if n != ONE]
                if [n for _, n in long] != [n for n in source.shape if n != ONE]:
                    break  # This reshape does more than add or drop axes of length 1.
                rest = iter(long)
                index = tuple(ZERO if n == ONE else next(rest)[0] for n in source.shape)
            value, index = source, index[: len(source.shape)]
        return value, index
