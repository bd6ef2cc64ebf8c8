"""Takes boolean carries out of counted loops, or makes reductions of them. Results never change.

After `s = 0.0`, a flag says that `s` is still Python's float, and `s += x[i]` clears it. As a plain
carry, that flag would keep the loop from being vectorised or threaded.

    %s, %f = for [%n] 0.0, True                 %s = for [%n] 0.0
      (%i, %s.1, %f.1) {              becomes     ...
        ...                                     %0 = greater %n, 0
        yield %sum, False                       %f = select %0, False, True

A flag that only some iterations clear becomes `%f.1 & %kept`, which is a reduction. One that is
cleared whenever a running maximum or minimum moves is found by comparing that with its start.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from qiln import ops
from qiln.ir import (
    BOOL,
    FALSE,
    INT64,
    TRUE,
    Cloning,
    Const,
    Node,
    Operand,
    Program,
    Region,
    Renaming,
    Type,
    Var,
)
from qiln.optimize.core import Rewriter

_OPERATORS = {FALSE: "bitwise_and", TRUE: "bitwise_or"}
"""What combines a flag that, once it has this value, keeps it."""
_MIRRORS = {"less": "greater", "greater": "less"}


def settle_flags(program: Program) -> Program:
    """The carries that it replaces stay, as dead code."""
    return _Flags().program(program) if any(map(_flags, program.body.walk())) else program


def _flags(node: Node) -> list[int]:
    if not isinstance(node.op, ops.Loop) or node.op.conditional:
        return []
    return [k for k, result in enumerate(node.results) if result.type == Type(BOOL)]


class _Body:
    """The values inside one loop."""

    def __init__(self, loop: Node) -> None:
        self.region, self.carries = loop.body, ops.boundary(loop).params
        self.makers: dict[Operand, Node] = {}
        self.uses = Counter(self.region.results)
        self.inside: set[Operand] = set(self.region.params)
        for node in self.region.walk():
            self.makers.update(dict.fromkeys(node.results, node))
            self.inside.update(node.results, *(region.params for region in node.regions))
            self.uses.update([*node.operands, *(v for r in node.regions for v in r.results)])

    def is_sticky(self, k: int, final: Const) -> bool:
        """Whether a flag can only change to `final`, and nothing but its next value reads it."""
        reads: Counter[Operand] = Counter()

        def follow(value: Operand, starts: set[Operand]) -> bool:
            if isinstance(value, Const):
                return value == final
            reads[value] += 1
            if value in starts or reads[value] > 1:
                return True
            if (node := self.makers.get(value)) is None:
                return False
            position = node.results.index(value)
            if isinstance(node.op, ops.Loop):
                edge = ops.boundary(node)
                initial, param, yielded, _ = edge.carries[position]
                if param in edge.controls:
                    return False
                return follow(initial, starts) and follow(yielded, starts | {param})
            if isinstance(node.op, ops.Branch):
                return all(follow(each, starts) for each in ops.boundary(node).yielded(position))
            if isinstance(node.op, ops.Select):
                return all(follow(each, starts) for each in node.operands[1:])
            if node.op != ops.Ufunc(_OPERATORS[final]):
                return False
            before = reads.copy()
            if follow(node.operands[0], starts):
                return True
            reads.subtract(reads - before)
            return follow(node.operands[1], starts)

        carry = self.carries[k]
        if not follow(self.region.results[k], {carry}):
            return False
        return all(reads[value] == self.uses[value] for value in (carry, *+reads))

    def contest(self, k: int, best: int) -> tuple[str, Operand] | None:
        """The test and the flag's new value, if it gets that just when `best` is beaten."""
        found: set[tuple[str, Operand]] = set()
        in_step = {(self.carries[k], self.carries[best])}

        def follow(pair: tuple[Operand, Operand]) -> bool:
            node = self.makers.get(pair[0])
            if pair in in_step or node is None or node is not self.makers.get(pair[1]):
                return pair in in_step
            if not isinstance(node.op, ops.Loop | ops.Branch):
                return False
            edge, (i, j) = ops.boundary(node), map(node.results.index, pair)
            yields = [(values[i], values[j]) for values in edge.yields]
            if edge.feeds_back:
                in_step.add((edge.params[i], edge.params[j]))
                yields.append((edge.inputs[i], edge.inputs[j]))
            elif self.invariant(yields[0][0]) is not None and (test := self.test(node, *yields)):
                found.add((test, yields.pop(0)[0]))
            if all(map(follow, yields)):
                in_step.add(pair)  # type: ignore[arg-type]
            return pair in in_step

        is_tied = follow((self.region.results[k], self.region.results[best]))
        return found.pop() if is_tied and len(found) == 1 else None

    def contests(self, flags: Sequence[int]) -> dict[int, tuple[int, str, Operand]]:
        """The flags that follow an extreme, each with that carry, its test and the flag's value."""
        numbers = [j for j, v in enumerate(self.carries) if not v.shape and v.dtype.kind in "iuf"]
        return {k: (j, *found) for k in flags for j in numbers if (found := self.contest(k, j))}

    def test(self, branch: Node, *yields: tuple[Operand, Operand]) -> str | None:
        """The strict comparison that the first arm's value has won against the second's."""
        node, rivals = self.makers.get(branch.operands[0]), tuple(value for _, value in yields)
        if node is None or not isinstance(node.op, ops.Ufunc) or node.op.function not in _MIRRORS:
            return None
        tests = {rivals: node.op.function, rivals[::-1]: _MIRRORS[node.op.function]}
        return tests.get(tuple(node.operands))

    def invariant(self, value: Operand) -> list[Node] | None:
        """The nodes that compute a value, if they could run before the loop."""
        if value not in self.inside:
            return []
        node = self.makers.get(value)
        if node is None or value.shape or not isinstance(node.op, ops.Elementwise | ops.SizeOf):
            return None
        parts = [self.invariant(use) for use in sorted(node.uses, key=lambda var: var.key)]
        if None in parts:
            return None
        return list(dict.fromkeys([*(each for part in parts for each in part or ()), node]))


class _Flags(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.original: Node | None = None
        """The loop at hand before its inner loops were rewritten, which hides some patterns."""

    def visit(self, node: Node) -> None:
        outer, self.original = self.original, node
        super().visit(node)
        self.original = outer

    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        if not (flags := _flags(node)) or self.original is None:
            return None
        builder, body, before = self.builder, _Body(node), _Body(self.original)
        plain = {
            k: found for k, found in before.contests(flags).items() if isinstance(found[2], Const)
        }
        contests, known = body.contests(flags) | plain, dict[int, Operand]()
        neutral, sticky = Renaming(), dict[int, str]()
        for k in (k for k in flags if k not in contests):
            if (last := self.last_value(node, body, k)) is not None:
                count = ops.size(builder, node.sizes[0])
                runs = ops.ufunc(builder, "greater", count, Const(0, INT64))
                known[k] = ops.select(builder, runs, last, node.operands[k])
            elif final := next((each for each in _OPERATORS if before.is_sticky(k, each)), None):
                neutral.bind(body.carries[k], Const(not final.value, BOOL))
                sticky[k] = _OPERATORS[final]
        results: list[Operand] = list(self.keep(_reducing(node, neutral, sticky)))
        for k, (j, test, value) in contests.items():
            moved = ops.ufunc(builder, test, results[j], node.operands[j])
            known[k] = ops.select(builder, moved, self.hoisted(body, value), node.operands[k])
        return [known.get(k, result) for k, result in enumerate(results)]

    def hoisted(self, body: _Body, value: Operand) -> Operand:
        return Cloning().inline(self.builder, Region((), body.invariant(value) or (), [value]))[0]

    def last_value(self, loop: Node, body: _Body, k: int) -> Operand | None:
        """What a flag is after any number of iterations but 0, if that is known beforehand."""
        result = body.region.results[k]
        if body.invariant(result) is not None:
            return self.hoisted(body, result)
        # An inner loop's `select runs, value, flag` does nothing more the second time.
        node = body.makers.get(result)
        if node is None or node.op != ops.Select() or node.operands[2] is not body.carries[k]:
            return None
        if any(body.invariant(each) is None for each in node.operands[:2]):
            return None
        runs, value = (self.hoisted(body, each) for each in node.operands[:2])
        return ops.select(self.builder, runs, value, loop.operands[k])


def _reducing(loop: Node, neutral: Renaming, sticky: dict[int, str]) -> Node:
    """The body starts each of these flags at its neutral value, and then combines it."""
    if not sticky:
        return loop
    body, carries = loop.body, ops.boundary(loop).params
    nodes, results = list(map(neutral.node, body.nodes)), list(neutral.operands(body.results))
    for k, function in sticky.items():
        operands, results[k] = [carries[k], results[k]], (combined := Var(Type(BOOL)))
        nodes.append(Node(ops.Ufunc(function), operands, [combined], location=loop.location))
    return loop.replace(regions=[Region(body.params, nodes, results)])
