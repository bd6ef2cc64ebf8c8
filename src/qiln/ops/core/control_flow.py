"""Loops and branches.

Sizes that differ between iterations or branches are ordinary integer results, which the types of
later results mention:

    %m: i64, %y: f64[%m] = for [%steps] %n, %x
      (%i: i64, %k: i64, %a: f64[%k]) {
        ...
        yield %doubled_k, %doubled_a
      }
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qiln import ir
from qiln.ir import (
    BOOL,
    INDEX,
    Builder,
    Evaluator,
    Node,
    Operand,
    Shape,
    Size,
    Type,
    Var,
    frozen,
    require,
)
from qiln.ops.core.boundaries import Boundary, ControlFlow, RegionOp

CPU = "cpu"


def verify_binding(variables: Sequence[Var], values: Sequence[Operand], what: str) -> None:
    """Check that `values` fit `variables`, whose types may mention one another as sizes."""
    require(len(variables) == len(values), f"the number of {what} is wrong")
    pairs = list(zip(variables, values, strict=True))
    # A variable that is a size in the others' types stands for the value that it is bound to.
    sizes: dict[ir.Atom, Size] = {v: ir.size_of(value) for v, value in pairs if v.type == INDEX}
    for k, (variable, value) in enumerate(pairs):
        wanted = variable.type.substitute(sizes)
        require(value.type == wanted, f"number {k} of the {what} has the wrong type")


@frozen
class Loop(ControlFlow):
    """Runs its region on the carries. The region's first parameter counts iterations from 0.

    The node's size, if it has one, limits the iterations. A `conditional` loop also stops when its
    first carry is false, so one op serves `for`, `while`, and `for` with `break`. In an
    `independent` one, the user declares that no iteration touches an element that another writes.

    The pass `schedule-loops` sets `as_kernel`, `threaded`, `vectors` and `private`. They say how
    the back end runs the loop, and do not change what it computes.
    """

    conditional: bool = False
    independent: bool = False
    cold: bool = False
    """It runs only when an error is certain or nearly so. Passes leave it alone."""
    as_kernel: bool = False
    """Whether a long run becomes a kernel, with vectors and threads, once its indices pass."""
    threaded: bool = False
    vectors: int = 0
    """How many vector registers of iterations run at a time, each iteration in a lane."""
    private: tuple[int, ...] = ()
    """The positions of the carried arrays that each chunk of iterations has its own copy of."""
    blocks: bool = False
    """A pass vouches that the iterations are independent, and that each array carry ends in its own
    memory. Each iteration is worth a thread."""
    tiles: bool = False
    """It only hands tiles to the loops and kernels inside, and is not worth optimising itself."""

    @property
    def name(self) -> str:
        return "while" if self.conditional else "for"

    def attributes(self) -> dict[str, Any]:
        given = super().attributes().items()
        return {name: value for name, value in given if value and name != "conditional"}

    def boundary(self, node: Node) -> Boundary:
        counter, *carries = node.body.params
        return Boundary(
            node.results,
            [node.body.results],
            node.operands,
            carries,
            indices=[counter],
            extents=node.sizes,
            controls=carries[:1] if self.conditional else (),
            feeds_back=True,
        )

    def keep_results(self, node: Node, kept: Sequence[int]) -> Node:
        # A carry goes as a whole: the base class drops its result and yield, and here the rest
        # goes.
        edge, node = self.boundary(node), super().keep_results(node, kept)
        params = [edge.counter, *(edge.params[k] for k in kept)]
        body = ir.Region(params, node.body.nodes, node.body.results)
        return node.replace(operands=[edge.inputs[k] for k in kept], regions=[body])

    def verify(self, node: Node) -> None:
        edge = self.boundary(node)
        carries = edge.params
        require(edge.counter.type == INDEX, "the first parameter counts iterations")
        require(len(node.sizes) == 1 or (self.conditional and not node.sizes), "it needs a limit")
        require(not self.conditional or carries[0].type == Type(BOOL), "the condition is boolean")
        verify_binding(carries, edge.inputs, "initial values")
        verify_binding(carries, edge.yields[0], "yielded values")
        verify_binding(carries, edge.results, "results")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        carries = list(values)
        for i in range(cx.size(node.sizes[0])) if node.sizes else itertools.count():
            if self.conditional and not carries[0]:
                break
            carries = cx.run(node.body, [np.int64(i), *carries])
        return carries


class Branch(ControlFlow):
    """Runs one of its regions.

    A boolean operand picks the first of two if true. An integer picks the region of that number,
    or the last if there is none.
    """

    name = "branch"

    def verify(self, node: Node) -> None:
        (selector,) = node.operands
        two_way = selector.type == Type(BOOL) and len(node.regions) == 2
        require(two_way or (selector.type == INDEX and node.regions), "the selector does not fit")
        for k, region in enumerate(node.regions):
            require(not region.params, "a branch has no parameters")
            verify_binding(node.results, region.results, f"values that branch {k} yields")

    @staticmethod
    def taken(node: Node, selector: Any) -> int:
        """The number of the region that runs for this value of the selector."""
        if node.operands[0].dtype == BOOL:
            return 0 if selector else 1
        return int(selector) if 0 <= selector < len(node.regions) else len(node.regions) - 1

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return cx.run(node.regions[self.taken(node, values[0])], [])


@frozen
class Platform(ir.Op):
    """The position of the platform among `names`. With a `default`, any other comes after them.

    It selects a branch, and becomes a constant when the program is lowered for a platform.
    """

    name = "platform"
    names: tuple[str, ...]
    default: bool

    def position(self, platform: str) -> int:
        if platform not in self.names and not self.default:
            raise NotImplementedError(
                f"platform_dependent has no branch for the platform {platform!r}, only for "
                f"{list(self.names)}. Add {platform}= or default="
            )
        return (*self.names, platform).index(platform)

    def verify(self, node: Node) -> None:
        require(not node.operands and node.result.type == INDEX, "it gives an i64 from nothing")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return [np.int64(self.position(CPU))]


class Threads(ir.Op):
    """How many threads share the work. A pass may cut work by it, if no result depends on that."""

    name = "threads"

    def verify(self, node: Node) -> None:
        require(not node.operands and node.result.type == INDEX, "it gives an i64 from nothing")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return [np.int64(2)]


class Scoped(RegionOp):
    """An op that runs its one region once, and gives what that yields."""

    takes_objects = True

    def verify(self, node: Node) -> None:
        require(not node.body.params, "its region has no parameters")
        verify_binding(node.results, node.body.results, "yielded values")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return cx.run(node.body, [])


def in_order(node: Node) -> Node:
    """The node, no longer declared parallel. Use it after making iterations depend on others."""
    if isinstance(node.op, Loop) and node.op.independent:
        return node.replace(op=replace(node.op, independent=False))
    return node


def for_range(
    builder: Builder,
    count: Size,
    initial: Sequence[Operand],
    body: Callable[..., Sequence[Operand]],
) -> tuple[Var, ...]:
    """A counted loop whose carries keep their types. `body` gets the counter, then the carries."""
    counter, carries = Var(INDEX, "i"), [Var(value.type) for value in initial]
    with builder.inside() as block:
        region = block.region([counter, *carries], body(Size.of(counter), *carries))
    results = [Var(value.type) for value in initial]
    return builder.add(Node(Loop(), initial, results, [count], [region], builder.here()))


def for_each(
    builder: Builder,
    shape: Shape,
    initial: Sequence[Operand],
    body: Callable[..., Sequence[Operand]],
    position: Shape = (),
) -> Sequence[Operand]:
    """Nested loops over `shape` in C order. `body` gets the position, then the carries."""
    if len(position) == len(shape):
        return body(position, *initial)
    return for_range(
        builder,
        shape[len(position)],
        initial,
        lambda i, *carries: for_each(builder, shape, carries, body, (*position, i)),
    )


def branch(
    builder: Builder, selector: Operand, *arms: Callable[[], Sequence[Operand]]
) -> tuple[Var, ...]:
    """A branch whose arms yield the same types."""
    regions = []
    for arm in arms:
        with builder.inside() as block:
            regions.append(block.region((), arm()))
    results = [Var(value.type) for value in regions[0].results]
    return builder.add(Node(Branch(), [selector], results, (), regions, builder.here()))
