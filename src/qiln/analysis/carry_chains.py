"""Follows one carry through a loop's body, to see whether it forces an order on the iterations.

A carry's *chain* is the set of values that it becomes on its way to the `yield`. A scalar may only
be combined with new values by one associative function, which makes it a reduction. An array may
only be read and updated in place, and `dependence.py` then compares the indices. A scalar may also
follow a minimum or a maximum, as the index of the best element does.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from qiln import ops
from qiln.analysis.aliasing import is_alias, targets
from qiln.analysis.obstacles import Dependent, Obstacle
from qiln.analysis.use_def import definitions, leaves_of
from qiln.ir import INDEX, TRUE, Atom, Node, Operand, Region, Shape, Size, Var, compose

LAST = "last"
"""The kind of a carry that no iteration reads, so that only its last value counts."""
FOLLOWER = "follower"
"""The kind of a carry that gets a new value just when a minimum or a maximum does."""
MIRRORED = {"less": "greater", "greater": "less"}
MIRRORED |= {f"{a}_equal": f"{b}_equal" for a, b in MIRRORED.items()}
"""For each comparison, the one that gives the same result with its operands swapped."""


class Reduction(NamedTuple):
    """How a scalar carry, or each element of a private array, combines the iterations' values."""

    kind: str
    """A ufunc, `LAST`, `FOLLOWER`, or the comparison that a new minimum or maximum passes."""
    check: Node | None = None
    """The checked addition, if the total is a Python int that may overflow."""
    leader: int | None = None
    """The position of the carry that a `FOLLOWER` follows."""
    signs: frozenset[Size] = frozenset()
    """It is a reduction only if none of these sizes is negative."""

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
        self.also_chosen: set[Operand] = set()
        """What the comparisons decide besides this carry. Each must belong to a follower."""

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
        """A comparison may only pick the better of its two values, and what goes with that."""
        self.require(isinstance(node.op, ops.Branch | ops.Select) and not node.effects)
        for step in (step for arm in node.regions for step in arm.nodes):
            self.require(not step.regions and not self.among(list(step.uses)))
        kind, candidate, best = comparison
        pairs = _cases(node)
        # The arms may be swapped only for integers, which have no NaN and no signed zeros.
        if self.is_integer and pairs == [(best, candidate)]:
            kind, pairs = MIRRORED[kind], [(candidate, best)]
        for pair, result in zip(pairs, node.results, strict=True):
            if pair == (candidate, best):
                self.kinds.add(kind)
                self.members.add(result)
            else:
                self.require(not self.among(pair))
                self.also_chosen.add(result)


def _cases(node: Node) -> list[tuple[Operand, Operand]]:
    """For each result of a branch or a select, its value if the test holds and if it does not."""
    cases = [arm.results for arm in node.regions] or [(o,) for o in node.operands[1:]]
    return list(zip(cases[0], cases[1], strict=True))


class _RunningTotal(_ScalarChain):
    """An element that is read, combined with new values, and written back to the same place."""

    def __init__(self, read: Node, arrays: Set[Operand]) -> None:
        super().__init__(read.result)
        self.read, self.arrays, self.writes = read, arrays, list[Node]()

    def visit(self, node: Node) -> None:
        if isinstance(node.op, ops.Update):
            self.require(node.operands[0] in self.arrays and node.sizes == self.read.sizes)
            self.writes.append(node)
        else:
            super().visit(node)


def running_total(region: Region, read: Node, arrays: Set[Operand]) -> tuple[set[str], list[Node]]:
    """The reductions and writes that a `read` in this region leads to. May raise `Dependent`."""
    chain = _RunningTotal(read, arrays)
    chain.require(not chain.follow(region) and not chain.check and not chain.comparisons)
    return chain.kinds, chain.writes


class _FollowerChain(_Chain):
    """Nothing may read a follower. It stays as it is unless its leader's comparison holds."""

    def __init__(self, carry: Var, leader: _ScalarChain) -> None:
        super().__init__(carry)
        self.leader = leader

    def visit(self, node: Node) -> None:
        if not node.operands or node.operands[0] not in self.leader.comparisons:
            self.require(isinstance(node.op, ops.Loop | ops.Branch))
            self.enter(node)
            return
        self.require(all(self.members.isdisjoint(n.uses) for r in node.regions for n in r.nodes))
        for (new, old), result in zip(_cases(node), node.results, strict=True):
            self.require(new not in self.members)
            if old in self.members:
                self.members.add(result)

    def is_in_step(self, body: Region, yields: tuple[Operand, Operand]) -> bool:
        """Whether it and its leader take the same path through the body, and change together."""
        defined = definitions(body.walk())
        seen: set[tuple[Operand, Operand]] = {(self.carry, self.leader.carry)}
        todo = [yields]
        while todo:
            if (pair := todo.pop()) in seen:
                continue
            seen.add(pair)
            first, second = map(defined.get, pair)
            if first is None or second is None or not first.operands or not second.operands:
                return False
            i, j = first.results.index(pair[0]), second.results.index(pair[1])
            test = first.operands[0]
            if test in self.leader.comparisons and test is second.operands[0]:
                todo.append((_cases(first)[i][1], _cases(second)[j][1]))
            elif first is second and isinstance(first.op, ops.Loop | ops.Branch):
                edge = ops.boundary(first)
                todo += [(values[i], values[j]) for values in edge.yields]
                if edge.feeds_back:
                    seen.add((edge.params[i], edge.params[j]))
                    todo.append((edge.inputs[i], edge.inputs[j]))
            else:
                return False
        return True


class ArrayChain(_Chain):
    """Collects the accesses to an array, and checks that it stays in its own memory."""

    def __init__(self, carry: Var, windows: dict[Atom, Size]) -> None:
        super().__init__(carry)
        self.windows = windows
        self.accesses: dict[Access, None] = {}
        self.views: set[Operand] = set()
        self.references = 1
        self.users: list[Node] = []
        """The nodes that read or write its elements."""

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
        if not isinstance(op, ops.Loop | ops.Branch | ops.Own | ops.Cast):
            self.users.append(node)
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


def runs_once(loop: Node, known: Set[Var]) -> frozenset[Size] | None:
    """The sizes that must not be negative for an inner loop to run, in terms of `known` values."""
    edge = ops.boundary(loop)
    sizes = [extent.unclamped() - 1 for extent in edge.extents]
    if (edge.controls and edge.inputs[0] != TRUE) or not known >= leaves_of(sizes):
        return None
    if any((size.constant or 0) < 0 for size in sizes):
        return None
    return frozenset(size for size in sizes if size.constant is None)


def _unread(body: Region, carry: Var, known: Set[Var]) -> frozenset[Size] | None:
    """The sizes that must not be negative for the body not to read the carry, if there are any.

    After an inner loop, its variable has the value from before only if that loop never ran.
    """
    signs = frozenset[Size]()
    if carry in body.results or carry in leaves_of(s for p in body.params for s in p.shape):
        return None
    for node in (node for node in body.nodes if carry in node.uses):
        if not isinstance(node.op, ops.Loop) or carry in node.body.uses:
            return None
        params = (c.param for c in ops.boundary(node).carries if c.initial is carry)
        for more in (runs_once(node, known), *(_unread(node.body, p, known) for p in params)):
            if more is None:
                return None
            signs |= more
    return signs


def _follow_scalar(body: Region, carry: Var, position: int) -> tuple[Reduction, _ScalarChain]:
    chain = _ScalarChain(carry)
    if (signs := _unread(body, carry, body.uses)) is not None:
        return Reduction(LAST, signs=signs), chain
    chain.require(chain.follow(body) == [position] and len(chain.kinds) == 1)
    return Reduction(chain.kinds.pop(), chain.check), chain


def scalar_reductions(body: Region, carries: Mapping[int, Var]) -> dict[int, Reduction]:
    """Raises `Dependent` unless each of these carries, by position, is a reduction."""
    found, leaders, others = dict[int, Reduction](), dict[int, _ScalarChain](), list[int]()
    for k, carry in carries.items():
        try:
            found[k], chain = _follow_scalar(body, carry, k)
        except Dependent:
            others.append(k)
            continue
        if chain.also_chosen:
            # Only under a strict comparison does the best value tell whether it was replaced.
            chain.require(found[k].kind in ("less", "greater"))
            leaders[k] = chain
    explained: set[Operand] = set()
    for k in others:
        for position, leader in leaders.items():
            follower = _FollowerChain(carries[k], leader)
            if follower.is_in_step(body, (body.results[k], body.results[position])):
                follower.require(follower.follow(body) == [k])
                found[k] = Reduction(FOLLOWER, leader=position)
                explained |= follower.members
                break
        else:
            raise Dependent(Obstacle.CARRIED_VALUE, carries[k])
    for leader in leaders.values():
        leader.require(leader.also_chosen <= explained)
    return dict(sorted(found.items()))


def follow_array(body: Region, carry: Var, position: int, windows: dict[Atom, Size]) -> ArrayChain:
    """Raises `Dependent` unless the array carry at this position stays in its memory.

    Each axis of a window gets a counter of its own, which is added to `windows` with its extent.
    """
    chain = ArrayChain(carry, windows)
    chain.require(chain.follow(body) == [position] and chain.references == 1)
    chain.check_views(body)
    return chain
