"""The optional rules of an op: fusion, lowering, derivatives, transposes and batching.

An op has a rule if it derives from the class that declares it. Each rule gets a context `cx` from
the pass that calls it, and the protocol above the class says what that context offers.

    rule        class            context
    element     Fusible          Elements
    lower       Composite        a plain Builder
    jvp         Differentiable   Tangents
    transpose   Linear           Cotangents
    batch       Batchable        Batch
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from qiln.ir import Builder, Node, Op, Operand, Shape, Size, Type, Var, is_inexact
from qiln.ops.core.formulas import Formula

Tangent = Operand | None
"""None is a symbolic zero, for which no code is emitted."""


class Elements(Protocol):
    """What an element rule may ask of the kernel that is being built."""

    builder: Builder

    def at(self, operand: Operand, position: Shape) -> Operand:
        """The scalar at `position`. A scalar operand is the same everywhere."""


class Fusible(Op):
    """An op whose result can be computed one element at a time."""

    def cost(self, node: Node) -> int:
        """Rough work per element, where an addition is 1."""
        return 1

    def reads(self, node: Node, operand: int) -> Shape | None:
        """Where element `($0, $1, ...)` reads this operand. None if that depends on data."""
        raise NotImplementedError

    def element(self, cx: Elements, node: Node, position: Shape) -> Operand:
        """Emit the scalar code for the result's element at `position`."""
        raise NotImplementedError


class Composite(Op):
    """An op that the back end need not know, because it can be written with others."""

    def lower(self, builder: Builder, node: Node) -> Sequence[Operand] | None:
        """Emit the replacement and return its results, or return None to keep the node."""
        raise NotImplementedError


class Tangents(Protocol):
    """What a derivative rule may ask of forward mode."""

    builder: Builder

    def term(self, operand: Operand) -> Formula: ...

    def dense(self, tangent: Tangent, like: Operand) -> Operand:
        """The tangent, or zeros if there is none."""

    def wants(self, result: Var) -> bool:
        """Whether anything will read this result's tangent."""


class Differentiable(Op):
    """An op with a derivative rule. A `Composite` without one is differentiated as it lowers."""

    @property
    def is_flat(self) -> bool:
        """Whether the derivative is zero everywhere."""
        return False

    def jvp(self, cx: Tangents, node: Node, *tangents: Tangent) -> Sequence[Tangent] | None:
        """The results' tangents, linear in those of the operands. None if there is no rule.

        The node has been emitted. A scalar may stand for an array that it fills.
        """
        raise NotImplementedError


class Cotangents(Protocol):
    """What a transpose rule may ask. Each linear value has an accumulator, which it adds to."""

    builder: Builder

    def term(self, operand: Operand) -> Formula: ...

    def is_linear(self, operand: Operand) -> bool: ...

    def add(self, operand: Operand, cotangent: Operand) -> None:
        """Add to a linear operand, and ignore any other. A scalar operand gets an array's sum."""

    def add_at(
        self, operand: Operand, index: Shape, cotangent: Operand, indices: Sequence[Operand] = ()
    ) -> None:
        """Add to the window that a `view` or a `gather` opens."""

    def add_around(self, operand: Operand, index: Shape, window: Shape, cotangent: Operand) -> None:
        """Add everywhere but in a window."""


class Linear(Differentiable):
    """An op that is linear in its inexact operands, or in some of them."""

    def is_linear(self, node: Node, linear: Sequence[bool]) -> bool:
        """Whether it is linear in these operands together."""
        return all(map(is_inexact, node.results))

    def jvp(self, cx: Tangents, node: Node, *tangents: Tangent) -> Sequence[Tangent] | None:
        """By default, the op itself is applied to the tangents, if it is linear in them."""
        if not self.is_linear(node, [tangent is not None for tangent in tangents]):
            return None
        pairs = zip(node.operands, tangents, strict=True)
        operands = [cx.dense(tangent, o) if is_inexact(o) else o for o, tangent in pairs]
        return [cx.builder.emit(self, operands, node.result.type, node.sizes)]

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        """Add to the cotangent of each linear operand, given those of the results."""
        raise NotImplementedError


class Batch(Protocol):
    """What a batching rule may ask. A batched value has one more axis, which comes first."""

    builder: Builder
    size: Size

    def is_batched(self, operand: Operand) -> bool: ...

    def stacked(self, operand: Operand, shape: Shape | None = None) -> Operand:
        """The operand for the whole batch. A scalar may be repeated over a shape as well."""

    def index(
        self, index: Shape, window: Shape, indices: Sequence[Operand]
    ) -> tuple[Shape, list[Operand]]:
        """An index for the whole batch, and the integer arrays that it then mentions."""

    def write(
        self, base: Operand, index: Shape, value: Operand, indices: Sequence[Operand]
    ) -> Operand:
        """An `update` if such an index allows one, and else a `scatter`."""

    def evaluate(self, size: Size, window: Shape) -> Operand:
        """A size's value at each position of a window, for the whole batch."""


class Batchable(Op):
    """An op that can take a whole batch at once. Any other runs in a loop over the batch."""

    def batch(self, cx: Batch, node: Node) -> Operand:
        """Emit the node for the whole batch, and return its batched result.

        By default the op itself takes the stacked operands, which suits one that names no axis.
        """
        return cx.builder.emit(self, list(map(cx.stacked, node.operands)), batched_type(cx, node))


def batched_type(cx: Batch, node: Node) -> Type:
    return Type(node.result.dtype, (cx.size, *node.result.shape))
