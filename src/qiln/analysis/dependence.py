"""Finds out whether the iterations of a bufferized loop can run in any order, and at once.

Each carry must be a reduction, or an array that is written in place. No iteration may touch an
element that another one writes. What depends on sizes is left as a test for run time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from qiln import ops
from qiln.analysis.aliasing import is_alias, targets
from qiln.ir import (
    INDEX,
    ZERO,
    Atom,
    Effect,
    Node,
    Operand,
    Region,
    Shape,
    Size,
    Var,
    axis,
    is_object,
    size_of,
)

LAST = "last"
"""The kind of a carry that no iteration reads."""
_MAX_TESTS, _MAX_PAIRS = 16, 400
_COMBINING = ("add", "multiply", "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor")
_MIRRORS = {"less": "greater", "greater": "less"}
_MIRRORS |= {f"{a}_equal": f"{b}_equal" for a, b in _MIRRORS.items()}

Proof = frozenset[Size]
"""It holds if none of the sizes is negative."""


class Dependent(Exception):
    """The message says why the iterations must keep their order."""


class Reduction(NamedTuple):
    """`kind` is a ufunc, a comparison that the winner passes, or `LAST`. `check` may overflow."""

    kind: str
    check: Node | None = None

    @property
    def ufunc(self) -> str:
        """The one that combines its values, once they hold no NaN."""
        return {"greater": "maximum", "less": "minimum"}.get(self.kind.split("_")[0], self.kind)


class Plan(NamedTuple):
    """`reductions` are by carry. The loop is independent if `signs` and one of each set hold."""

    reductions: dict[int, Reduction]
    signs: Proof
    choices: set[frozenset[Proof]]


class _Chain:
    """The values that one carry passes through on its way to the next iteration."""

    def __init__(self, carry: Var, step: Callable[[Node], None]) -> None:
        self.members: set[Operand] = {carry}
        self.step, self.carry = step, carry

    def refuse(self) -> Dependent:
        name = f"`{self.carry.name}`" if self.carry.name else "a value"
        return Dependent(f"each iteration needs {name} from the one before")

    def require(self, condition: object) -> None:
        if not condition:
            raise self.refuse()

    def among(self, values: Sequence[Operand]) -> list[int]:
        return [k for k, value in enumerate(values) if value in self.members]

    def follow(self, region: Region) -> list[int]:
        """Gives the positions at which the region yields it."""
        for node in region.nodes:
            if not self.members.isdisjoint(node.uses):
                self.step(node)
        return self.among(region.results)

    def enter(self, node: Node) -> bool:
        """Follow it through a loop or a branch. Tells whether the node is one."""
        if not isinstance(node.op, ops.Loop | ops.Branch):
            return False
        entering, is_loop = self.among(node.operands), isinstance(node.op, ops.Loop)
        sizes = [*node.sizes, *(size for result in node.results for size in result.shape)]
        self.require(all(self.members.isdisjoint(size.leaves) for size in sizes))
        self.require(0 not in entering or (is_loop and node.op.name == "for"))
        self.members.update(node.regions[0].params[k + 1] for k in entering)
        first, *others = map(self.follow, node.regions)
        self.require(all(each == first for each in ([entering] if is_loop else others)))
        self.members.update(node.results[k] for k in first)
        return True


class _Scalar(_Chain):
    def __init__(self, carry: Var) -> None:
        super().__init__(carry, self.visit)
        self.is_whole = carry.dtype.kind in "biu"
        """Among floats, NaN and the sign of zero make the order of a contest matter."""
        self.kinds: set[str] = set()
        self.check: Node | None = None
        self.contests: dict[Operand, tuple[str, Operand, Operand]] = {}
        """The tests that compare a new value with the best so far, in that order."""

    def visit(self, node: Node) -> None:
        op, operands = node.op, node.operands
        if operands and operands[0] in self.contests:
            arms = [(r.nodes, *r.results) for r in node.regions] or [((), o) for o in operands[1:]]
            kind, *rivals = self.contests[operands[0]]
            if self.is_whole and arms[:1] == [((), rivals[1])]:
                kind, arms = _MIRRORS[kind], arms[::-1]
            self.require(isinstance(op, ops.Branch | ops.Select))
            self.require(arms == [((), value) for value in rivals])
            self.kinds.add(kind)
            self.members.add(node.result)
            return
        self.require(self.contests.keys().isdisjoint(operands))
        if self.enter(node):
            return
        if isinstance(op, ops.SizeOf):
            self.require(not node.result.shape)
            own = next(leaf for leaf in node.sizes[0].leaves if leaf in self.members)
            self.require(self.members.isdisjoint((node.sizes[0] - Size.of(own)).leaves))
            self.kinds.add("add")
        elif isinstance(op, ops.Ufunc | ops.Checked) and len(operands) == 2:
            self.require(len(self.among(operands)) == 1)
            self.combine(node, op.function, self.among(operands)[0])
        else:
            raise self.refuse()
        self.members.add(node.result)

    def combine(self, node: Node, function: str, side: int) -> None:
        if function in _MIRRORS and (self.is_whole or "equal" not in function):
            kind = function if side else _MIRRORS[function]
            self.contests[node.result] = kind, node.operands[1 - side], node.operands[side]
            return
        function = "add" if function == "subtract" and not side else function
        is_checked = isinstance(node.op, ops.Checked)
        self.require(function in _COMBINING)
        self.require(function != "multiply" or (self.is_whole and not is_checked))
        self.kinds.add(function)
        self.check = node if is_checked else self.check

    def among(self, values: Sequence[Operand]) -> list[int]:
        self.require(self.contests.keys().isdisjoint(values))
        return super().among(values)


class _Access(NamedTuple):
    """An index, in the counters and positions around it. One that is not known has no axes."""

    where: Shape
    writes: bool


class _Array(_Chain):
    def __init__(self, carry: Var, extents: dict[Atom, Size]) -> None:
        super().__init__(carry, self.visit)
        self.extents, self.accesses = extents, dict[_Access, None]()
        self.windows: set[Operand] = set()
        self.references = 1

    def access(self, index: Shape, window: Shape, writes: bool) -> None:
        positions = {axis(k): Var(INDEX) for k in range(len(window))}
        self.extents.update(zip(positions.values(), window, strict=True))
        named: dict[Atom, Size] = {a: Size.of(position) for a, position in positions.items()}
        self.accesses[_Access(tuple(size.substitute(named) for size in index), writes)] = None

    def visit(self, node: Node) -> None:
        op, written = node.op, [(node.operands[k], result) for k, result in targets(node)]
        written = [(target, result) for target, result in written if target in self.members]
        if isinstance(op, ops.Share | ops.Release):
            self.references += 1 if isinstance(op, ops.Share) else -1
            self.members.update(node.results)
            return
        self.require(self.references == 1)
        if self.enter(node):
            self.require(self.references == 1)
        elif isinstance(op, ops.Own | ops.Cast):
            self.members.add(node.result)
        elif isinstance(op, ops.View):
            self.access(node.sizes, node.result.shape, False)
        elif isinstance(op, ops.Update):
            self.access(node.sizes, (), True)
        elif isinstance(op, ops.Kernel):
            for output in op.each_output(node):
                if output.target in self.members:
                    self.access(output.index, op.domain(node), True)
            self.follow(node.regions[0])
        else:
            self.require(not written and not isinstance(op, ops.Call))
            self.accesses[_Access((), False)] = None
        if is_alias(node) and node.result not in self.members:
            self.windows.add(node.result)
        self.members.update(result for _, result in written)

    def check_windows(self, body: Region) -> None:
        """A window that is held on to would see later writes, or make them copy."""
        for node in body.walk():
            if node.operands and node.operands[0] in self.windows:
                self.require(not isinstance(node.op, ops.Share))
                if is_alias(node):
                    self.windows.add(node.result)


class _Span(NamedTuple):
    """On one axis, an access lies between `step * counter + low` and the same with `high`."""

    step: Size
    low: Size
    high: Size
    signs: Proof


def _is_likely(size: Size) -> bool:
    """Whether it may not be negative, where the values in it are large."""
    if size.constant is not None:
        return size.constant >= 0
    return any(coefficient > 0 for monomial, coefficient in size.terms if monomial)


class _Indices:
    """What is known of the integers inside one loop."""

    def __init__(self, loop: Node) -> None:
        (body,) = loop.regions
        self.counter, self.count = body.params[0], loop.sizes[0].unclamped()
        self.inside: set[Atom] = set(body.params[1:])
        self.extents: dict[Atom, Size] = {}
        self.makers: dict[Atom, Node] = {}
        for node in body.walk():
            self.makers.update(dict.fromkeys(node.results, node))
            self.inside.update(node.results, *(region.params for region in node.regions))
            if isinstance(node.op, ops.Loop | ops.Kernel):
                count = 1 if isinstance(node.op, ops.Loop) else None
                self.extents.update(zip(node.regions[0].params[:count], node.sizes, strict=False))

    def spelled(self, size: Size, signs: list[Size]) -> Size:
        """Without the values that the body computes. It is right if no sign is negative."""
        meanings: dict[Atom, Size] = {}
        for leaf in size.leaves & self.makers.keys():
            node = self.makers[leaf]
            if isinstance(node.op, ops.SizeOf):
                meanings[leaf] = self.spelled(node.sizes[0], signs)
            elif isinstance(node.op, ops.CheckIndex):
                meanings[leaf] = self.spelled(size_of(node.operands[0]), signs)
                signs.append(meanings[leaf])
        return size.substitute(meanings)

    def bound(self, size: Size, side: int, signs: list[Size]) -> Size | None:
        """The least or the greatest value that one iteration gives it."""
        size = self.spelled(size, signs)
        while found := size.leaves & self.extents.keys():
            inner = max(found, key=lambda leaf: leaf.key)
            slope = size.coefficient(inner)
            size -= slope * Size.of(inner)
            if inner in size.leaves or inner in slope.leaves:
                return None
            if slope.constant is None:
                signs.append(slope)
            if ((slope.constant or 1) > 0) == bool(side):
                size += slope * (self.spelled(self.extents[inner], signs).unclamped() - 1)
        return size if self.inside.isdisjoint(size.leaves) else None

    def split(self, size: Size | None) -> tuple[Size, Size] | None:
        """As a multiple of the counter, and the rest."""
        if size is None:
            return None
        step = size.coefficient(self.counter)
        rest = size - step * Size.of(self.counter)
        return None if self.counter in rest.leaves | step.leaves else (step, rest)

    def ends(self, step: Size, rest: Size) -> list[Size]:
        """What may be the least value over all iterations."""
        first, last = rest, rest + step * (self.count - 1)
        return [first, last] if step.constant is None else [last if step.constant < 0 else first]

    def span(self, size: Size) -> _Span | None:
        todo: list[Size] = []
        low, high = (self.split(self.bound(size, side, todo)) for side in (0, 1))
        seen, signs = set[Size](), set[Size]()
        while todo:
            if (sign := todo.pop()) not in seen:
                seen.add(sign)
                if (least := self.split(self.bound(sign, 0, todo))) is None:
                    return None
                signs.update(self.ends(*least))
        if low is None or high is None or low[0] != high[0] or not all(map(_is_likely, signs)):
            return None
        return _Span(low[0], low[1], high[1], frozenset(s for s in signs if s.constant is None))

    def proofs(self, a: _Span, b: _Span) -> Iterator[list[Size]]:
        """The ways in which two iterations can be sure to stay apart on this axis."""
        if a.step == b.step != ZERO:
            width = -a.step if (a.step.constant or 0) < 0 else a.step
            yield [width - 1 - (a.high - b.low), width - 1 - (b.high - a.low)]
        for above, below in ((a, b), (b, a)):
            tops = self.ends(-below.step, -below.high)
            yield [low + top - 1 for low in self.ends(above.step, above.low) for top in tops]

    def ways(self, a: _Span, b: _Span) -> dict[Proof, Proof]:
        """What is left for run time of each proof that may hold, with the signs that it needs."""
        found = {}
        for proof in self.proofs(a, b):
            if all(map(_is_likely, proof)):
                found[frozenset(s for s in proof if s.constant is None)] = a.signs | b.signs
            if frozenset() in found:
                break
        return found


def _clashes(a: Sequence[_Span | None], b: Sequence[_Span | None]) -> bool:
    """Whether two accesses with no proof are plainly a fixed distance from each other."""
    pairs = list(zip(a, b, strict=False))
    return bool(pairs) and all(
        x and y and x.step == y.step and (x.low - y.low).constant is not None for x, y in pairs
    )


def _keep_apart(array: _Array, indices: _Indices, is_vouched: bool, plan: Plan) -> set[Size]:
    """Adds the choices that the array needs to the plan, and gives the signs."""
    span, ways = cache(indices.span), cache(indices.ways)
    accesses = sorted(array.accesses, key=lambda access: not access.writes)
    pairs = [(a, b) for k, a in enumerate(accesses) if a.writes for b in accesses[k:]]
    signs: set[Size] = set()
    if len(pairs) > _MAX_PAIRS and not is_vouched:
        raise Dependent("it has too many indices to compare")
    for a, b in pairs:
        found: dict[Proof, Proof] = {}
        for x, y in zip(map(span, a.where), map(span, b.where), strict=False):
            found |= ways(x, y) if x and y else {}
            if frozenset() in found:
                break
        if not found and _clashes(*([*map(span, each.where)] for each in (a, b))):
            raise Dependent("an iteration uses elements that another one writes")
        if not found and not is_vouched:
            raise Dependent("an iteration may use elements that another one writes")
        if is_vouched:
            continue
        if frozenset() in found:
            signs |= found[frozenset()]
        else:
            plan.choices.add(frozenset(proof | needed for proof, needed in found.items()))
    return signs


def plan_loop(loop: Node, op: ops.Loop) -> Plan:
    """Raises `Dependent` if there is none."""
    (body,) = loop.regions
    if op.conditional:
        raise Dependent("it may end early")
    if Effect.HOST in body.effects:
        raise Dependent("it calls into Python")
    if Effect.WRITES in body.effects:
        raise Dependent("it writes to an array that Python can see")
    # Each object that the body makes or shares is released in it, or else becomes a carry.
    released = (node.operands[0] for node in body.walk() if isinstance(node.op, ops.Release))
    if Effect.MEMORY in body.effects and any(map(is_object, released)):
        raise Dependent("it handles Python objects")
    if any(map(is_object, body.params)):
        raise Dependent("it carries a Python object")
    labels = {node.op.label for node in body.walk() if isinstance(node.op, ops.Recursion)}
    if any(isinstance(node.op, ops.Recur) and node.op.label not in labels for node in body.walk()):
        raise Dependent("it is part of a recursion")
    plan, arrays, extents = Plan({}, frozenset(), set()), [], dict[Atom, Size]()
    for k, carry in enumerate(body.params[1:]):
        chain = _Array(carry, extents) if carry.shape else _Scalar(carry)
        if not carry.shape and not any(carry in n.uses for n in body.nodes):
            chain.require(carry not in body.results)
            plan.reductions[k] = Reduction(LAST)
            continue
        chain.require(chain.follow(body) == [k])
        if isinstance(chain, _Scalar):
            chain.require(len(chain.kinds) == 1)
            plan.reductions[k] = Reduction(chain.kinds.pop(), chain.check)
        else:
            chain.require(chain.references == 1)
            chain.check_windows(body)
            arrays.append(chain)
    if not arrays:
        return plan
    indices = _Indices(loop)
    indices.extents.update(extents)
    signs = frozenset().union(*(_keep_apart(a, indices, op.independent, plan) for a in arrays))
    if len(signs) + sum(len(proof) for each in plan.choices for proof in each) > _MAX_TESTS:
        raise Dependent("it has too many indices to compare")
    return plan._replace(signs=signs)
