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

from qiln import ir, ops
from qiln.analysis import Dataflow
from qiln.ir import ONE, ZERO, Builder, Const, Node, Operand, Region, Shape, Size, Var
from qiln.ops import Term

_DEPTH = 5
"""How many scalings and views may lie between a root and its square."""
_SCALINGS = ("multiply", "divide", "negative")
_KEEP_VALUES = ops.View | ops.Reshape | ops.Copy | ops.Convert


def _is_root(node: Node) -> bool:
    if node.op.name == "absolute":
        return node.operands[0].dtype.kind == "c"
    return node.op.name in ("magnitude", "sqrt", "hypot") and node.result.dtype.kind == "f"


def _may_be_fractional_power(node: Node) -> bool:
    if node.op.name != "power":
        return False
    _, exponent = node.operands
    return not isinstance(exponent, Const) or bool(exponent.value.real % 1)


class Roots:
    """The roots among some nodes, and what leads to them and follows from them."""

    def __init__(self, nodes: Sequence[Node], flow: Dataflow) -> None:
        self.flow = flow
        self.definitions: dict[Operand, Node] = {}
        self.region_of: dict[Operand, int] = {}
        """The number of the region that defines each value. A root must be in its square's."""
        self.squares: set[Operand] = set()
        """The values that have a smooth form, and so are not multiples of a root."""
        top = Region((), nodes, ())
        for number, region in enumerate([top, *(r for node in top.walk() for r in node.regions)]):
            for node in region.nodes:
                if len(node.results) == 1:
                    self.definitions[node.result], self.region_of[node.result] = node, number
        self.roots = list(filter(_is_root, self.definitions.values()))

    def smooth_form(self, node: Node) -> Region | None:
        """For an even power of a root: a region that yields the same value without that root."""
        if not self.roots or node.op.name not in ("multiply", "power"):
            return None
        builder = Builder(node.location)
        if (found := self._smooth_form(builder, node)) is None:
            return None
        self.squares.add(node.result)
        return builder.block.region((), [found])

    def _smooth_form(self, builder: Builder, node: Node) -> Operand | None:
        (first, second), region = node.operands, self.region_of[node.result]
        if node.op.name == "power":
            half = second.value.real / 2 if isinstance(second, Const) else 0
            is_even = half > 0 and half % 1 == 0
            square = self._square(builder, first, region, _DEPTH) if is_even else None
            return square.power(half).operand if square else None
        # A product is a square if one side is a root and the other has that root as a factor.
        for root, other in ((first, second), (second, first)):
            square = self._square(builder, root, region, _DEPTH)
            if square and (product := self._replaced(builder, other, root, square)):
                return product.operand
        return None

    def _square(self, builder: Builder, x: Operand, region: int, depth: int) -> Term | None:
        """`x * x` without a root, if `x` is a multiple of one."""
        if not depth or self.region_of.get(x) != region or x in self.squares or x.dtype.kind != "f":
            return None
        node = self.definitions[x]
        name, terms = node.op.name, [Term(builder, operand) for operand in node.operands]

        def square(k: int) -> Term | None:
            return self._square(builder, node.operands[k], region, depth - 1)

        if _is_root(node):
            if name == "absolute":
                return terms[0].real * terms[0].real + terms[0].imag * terms[0].imag
            if name == "hypot":
                first, second = (square(k) or terms[k] * terms[k] for k in range(2))
                return first + second
            return terms[0]
        if name == "multiply" and (inner := square(1)):
            return inner * terms[0] * terms[0]
        scales = name in _SCALINGS
        if not (scales or isinstance(node.op, _KEEP_VALUES)) or not (inner := square(0)):
            return None
        if not scales:
            return inner.of(builder.emit(node.op, [inner.operand], x.type, node.sizes))
        # Scale twice by the factor, since its own square may overflow. A negation has no factor.
        return reduce(lambda total, factor: total.apply(name, total, factor), terms[1:] * 2, inner)

    def _replaced(
        self, builder: Builder, x: Operand, factor: Operand, by: Term, depth: int = _DEPTH
    ) -> Term | None:
        """The product `x` with one of its factors replaced, if it has that factor."""
        if x is factor:
            return by
        node = self.definitions.get(x)
        if not depth or node is None or node.op.name not in _SCALINGS:
            return None
        # A divisor is not a factor.
        for k in range(2 if node.op.name == "multiply" else 1):
            if inner := self._replaced(builder, node.operands[k], factor, by, depth - 1):
                terms = [Term(builder, operand) for operand in node.operands]
                return inner.apply(node.op.name, *terms[:k], inner, *terms[k + 1 :])
        return None

    @cached_property
    def _under_a_root(self) -> set[Var]:
        """The values that flow into a root, or into a power that may be one."""
        powers = [node for node in self.definitions.values() if _may_be_fractional_power(node)]
        return self.flow.before(o for node in (*self.roots, *powers) for o in node.operands)

    def cancels(self, builder: Builder, node: Node) -> Operand | None:
        """For a difference under a root, the mask of where it subtracts an element from itself."""
        if node.op.name != "subtract" or node.result not in self._under_a_root:
            return None
        whole = ir.identity_index(len(node.result.shape))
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
        if not (depth and left and right):
            return None
        # The same ufunc gives the same number for the same operands.
        if left.op != right.op or not isinstance(left.op, ops.Ufunc):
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
                index = ir.compose(node.sizes, index)
            elif source.shape != value.shape and source.shape:
                long = [(i, n) for i, n in zip(index, value.shape, strict=True) if n != ONE]
                if [n for _, n in long] != [n for n in source.shape if n != ONE]:
                    break  # This reshape does more than add or drop axes of length 1.
                rest = iter(long)
                index = tuple(ZERO if n == ONE else next(rest)[0] for n in source.shape)
            value, index = source, index[: len(source.shape)]
        return value, index
