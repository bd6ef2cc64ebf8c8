"""Follows one carry through a loop's body, to see whether it forces an order on the iterations.

A carry's *chain* is the set of values that it becomes on its way to the `yield`. A scalar may only
be combined with new values by one associative function, which makes it a reduction. An array may
only be read and updated in place, and `dependence.py` then compares the indices.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from qiln import ops
from qiln.analysis.aliasing import is_alias, targets
from qiln.analysis.obstacles import Dependent, Obstacle
from qiln.analysis.use_def import leaves_of
from qiln.ir import INDEX, Atom, Node, Operand, Region, Shape, Size, Var, compose

LAST = "last"
"""The kind of a carry that no iteration reads, so that only its last value counts."""
MIRRORED = {"less": "greater", "greater": "less"}
MIRRORED |= {f"{a}_equal": f"{b}_equal" for a, b in MIRRORED.items()}
"""For each comparison, the one that gives the same result with its operands swapped."""


class Reduction(NamedTuple):
    """How a scalar carry combines the iterations' values."""

    kind: str
    """A ufunc, `LAST`, or for a min/max reduction the comparison that a new best value passes."""
    check: Node | None = None
    """The checked addition, if the total is a Python int that may overflow."""

    @property
    def ufunc(self) -> str:
        """The ufunc that gives the same result, if no value is NaN."""
        return {"greater": "maximum", "less": "minimum"}.get(self.kind.split("_")[0], self.kind)


class Access(NamedTuple):
    """A read or write of a carried array. The position is empty if it is not known."""

    position: Shape
    writes: bool


class _Chain:
    """The values that one carry has become so far. Any other use of them raises `Dependent`."""

    def __init__(self, carry: Var) -> None:
        self.carry = carry
        self.members: set[Operand] = {carry}

    def visit(self, node: Node) -> None:
        """Extend the chain by a node that uses it."""
        raise NotImplementedError

    def require(self, condition: object) -> None:
        if not condition:
            raise Dependent(Obstacle.CARRIED_VALUE, self.carry)

    def among(self, values: Sequence[Operand]) -> list[int]:
        return [k for k, value in enumerate(values) if value in self.members]

    def follow(self, region: Region) -> list[int]:
        """Extend the chain through a region. Gives the positions at which that yields it."""
        for node in region.nodes:
            if not self.members.isdisjoint(node.uses):
                self.visit(node)
        return self.among(region.results)

    def enter(self, node: Node) -> None:
        """Extend the chain through an inner loop or branch, which it must not steer."""
        edge = ops.boundary(node)
        entering = self.among(edge.inputs)
        self.members.update(edge.params[k] for k in entering)
        self.require(not self.among(edge.steering))
        self.require(all(self.members.isdisjoint(leaves_of(r.shape)) for r in node.results))
        # It must leave in the same place on every path, and in a loop that is where it came in.
        leaving, *others = map(self.follow, node.regions)
        self.require(all(each == leaving for each in ([entering] if edge.feeds_back else others)))
        self.members.update(node.results[k] for k in leaving)


class _Comparison(NamedTuple):
    """The test `kind(candidate, best)` of a min/max reduction."""

    kind: str
    candidate: Operand
    best: Operand


class _ScalarChain(_Chain):
    """Collects the kinds of reduction that the body applies to a scalar."""

    def __init__(self, carry: Var) -> None:
        super().__init__(carry)
        # Float min and max reductions depend on how ties are broken, because of NaN and -0.0.
        self.is_integer = carry.dtype.kind in "biu"
        self.kinds: set[str] = set()
        self.check: Node | None = None
        self.comparisons: dict[Operand, _Comparison] = {}

    def among(self, values: Sequence[Operand]) -> list[int]:
        # A comparison with the best value so far would come out otherwise in another order.
        self.require(self.comparisons.keys().isdisjoint(values))
        return super().among(values)

    def visit(self, node: Node) -> None:
        op, operands = node.op, node.operands
        if operands and operands[0] in self.comparisons:
            self.choose(node, self.comparisons[operands[0]])
            return
        own = self.among(operands)
        if isinstance(op, ops.Loop | ops.Branch):
            self.enter(node)
            return
        if isinstance(op, ops.SizeOf):
            # Integer sums may be written as sizes. The total must appear once, with a factor of 1.
            self.require(not node.result.shape)
            total = next(leaf for leaf in node.sizes[0].leaves if leaf in self.members)
            self.require(self.members.isdisjoint((node.sizes[0] - Size.of(total)).leaves))
            self.kinds.add("add")
        else:
            is_binary = isinstance(op, ops.Ufunc | ops.Checked) and len(operands) == 2
            self.require(is_binary and len(own) == 1)
            self.combine(node, own[0])
        self.members.add(node.result)

    def combine(self, node: Node, side: int) -> None:
        """The chain is the operand at `side` of a binary op."""
        assert isinstance(node.op, ops.Ufunc | ops.Checked)
        function, is_checked = node.op.function, isinstance(node.op, ops.Checked)
        if function in MIRRORED and (self.is_integer or "equal" not in function):
            kind = function if side == 1 else MIRRORED[function]
            best, candidate = node.operands[side], node.operands[1 - side]
            self.comparisons[node.result] = _Comparison(kind, candidate, best)
            return
        if function == "subtract" and side == 0:
            function = "add"
        self.require(function in ops.REDUCERS)
        # A part of a product may overflow where the whole does not.
        self.require(function != "multiply" or (self.is_integer and not is_checked))
        self.kinds.add(function)
        if is_checked:
            self.check = node

    def choose(self, node: Node, comparison: _Comparison) -> None:
        """A comparison may only pick the better of its two values."""
        self.require(isinstance(node.op, ops.Branch | ops.Select))
        self.require(not any(arm.nodes for arm in node.regions))
        # What is chosen if the test holds, and if it does not.
        cases = [arm.results for arm in node.regions] or [(o,) for o in node.operands[1:]]
        kind, candidate, best = comparison
        # The arms may be swapped only for integers, which have no NaN and no signed zeros.
        if self.is_integer and cases[0] == (best,):
            kind, cases = MIRRORED[kind], cases[::-1]
        self.require(cases == [(candidate,), (best,)])
        self.kinds.add(kind)
        self.members.add(node.result)


class _ArrayChain(_Chain):
    """Collects the accesses to an array, and checks that it stays in its own memory."""

    def __init__(self, carry: Var, windows: dict[Atom, Size]) -> None:
        super().__init__(carry)
        self.windows = windows
        self.accesses: dict[Access, None] = {}
        self.views: set[Operand] = set()
        self.references = 1

    def access(self, index: Shape, window: Shape, writes: bool) -> None:
        """Record an access, with a new counter for each axis of its window."""
        position = [Var(INDEX) for _ in window]
        self.windows.update(zip(position, window, strict=True))
        self.accesses[Access(compose(index, map(Size.of, position)), writes)] = None

    def visit(self, node: Node) -> None:
        op = node.op
        written = [result for target, result in targets(node) if target in self.members]
        if isinstance(op, ops.Share | ops.Release):
            self.references += 1 if isinstance(op, ops.Share) else -1
            self.members.update(node.results)
            return
        # With a second reference, an update would go to a copy.
        self.require(self.references == 1)
        if isinstance(op, ops.Loop | ops.Branch):
            self.enter(node)
            self.require(self.references == 1)
        elif isinstance(op, ops.Own | ops.Cast):
            self.members.add(node.result)
        elif isinstance(op, ops.View):
            self.access(node.sizes, node.result.shape, writes=False)
        elif isinstance(op, ops.Update):
            self.access(node.sizes, (), writes=True)
        elif isinstance(op, ops.Kernel):
            for output in op.each_output(node):
                if output.target in self.members:
                    self.access(output.index, op.domain(node), writes=True)
            self.follow(node.body)
        else:
            # Any other op may read every element.
            self.require(not written and not isinstance(op, ops.Call))
            self.accesses[Access((), writes=False)] = None
        if is_alias(node) and node.result not in self.members:
            self.views.add(node.result)
        self.members.update(written)

    def check_views(self, body: Region) -> None:
        """Refuse to share a view, which would see later writes or force them to copy."""
        for node in body.walk():
            if node.operands and node.operands[0] in self.views:
                self.require(not isinstance(node.op, ops.Share))
                if is_alias(node):
                    self.views.add(node.result)


def as_reduction(body: Region, carry: Var, position: int) -> Reduction:
    """Raises `Dependent` unless the scalar carry at this position is a reduction."""
    chain = _ScalarChain(carry)
    if not any(carry in node.uses for node in body.nodes):
        chain.require(carry not in body.results)
        return Reduction(LAST)
    chain.require(chain.follow(body) == [position] and len(chain.kinds) == 1)
    return Reduction(chain.kinds.pop(), chain.check)


def array_accesses(
    body: Region, carry: Var, position: int, windows: dict[Atom, Size]
) -> list[Access]:
    """Raises `Dependent` unless the array carry at this position stays in its memory.

    Each axis of a window gets a counter of its own, which is added to `windows` with its extent.
    """
    chain = _ArrayChain(carry, windows)
    chain.require(chain.follow(body) == [position] and chain.references == 1)
    chain.check_views(body)
    return list(chain.accesses)
