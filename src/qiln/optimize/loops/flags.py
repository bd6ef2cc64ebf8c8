"""Takes boolean carries out of counted loops, or makes reductions of them. Results never change.

After `s = 0.0`, a flag says that `s` is still Python's float, and `s += x[i]` clears it. As a plain
carry, that flag would keep the loop from being vectorised or threaded. There are three cases.

- Every iteration gives the flag the same value, so it only tells whether the loop ran:

      %f: bool = for [%n] %flag             %0: bool = greater %n, i64(0)
        (%i: i64, %f.1: bool) {       ->    %f: bool = select %0, bool(False), %flag
          yield bool(False)
        }

- The flag is *sticky*: some iterations clear it and none sets it, or the reverse. It becomes a
  reduction with `bitwise_and` or `bitwise_or`.
- The flag changes just when a running maximum or minimum does. It is found after the loop, by
  comparing that extreme with its initial value.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from qiln import analysis, ir, ops
from qiln.ir import BOOL, FALSE, TRUE, Const, Node, Operand, Program, Region, Renaming, Type, Var
from qiln.optimize.core import Rewriter

_OPERATORS = {FALSE: "bitwise_and", TRUE: "bitwise_or"}
"""The reduction for a sticky flag, by the value that it keeps once it has it."""


def settle_flags(program: Program) -> Program:
    """The carries that it replaces stay, for `dead_code.py` to remove."""
    return _Flags().program(program) if any(map(_flags, program.body.walk())) else program


def _flags(node: Node) -> list[int]:
    if not isinstance(node.op, ops.Loop) or node.op.conditional:
        return []
    return [k for k, result in enumerate(node.results) if result.type == Type(BOOL)]


class _Extreme(NamedTuple):
    """A flag gets `value` just when the carry at `position` is beaten, by the comparison `test`."""

    position: int
    test: str
    value: Operand


class _Body:
    """The values inside one loop."""

    def __init__(self, loop: Node) -> None:
        self.region, self.carries = loop.body, ops.boundary(loop).params
        self.definitions = analysis.definitions(self.region.walk())
        self.inside = analysis.defined_in(self.region)
        self.uses = Counter(self.region.results)
        for node in self.region.walk():
            self.uses.update([*node.operands, *(v for r in node.regions for v in r.results)])

    def is_sticky(self, k: int, final: Const) -> bool:
        """Whether a flag can only change to `final`, and nothing but its next value reads it."""
        reads: Counter[Operand] = Counter()

        # Goes back from the yield. On every path the flag must be `final`, or as it started.
        def follow(value: Operand, starts: set[Operand]) -> bool:
            if isinstance(value, Const):
                return value == final
            reads[value] += 1
            if value in starts or reads[value] > 1:
                return True
            if (node := self.definitions.get(value)) is None:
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
            # The flag may be on either side. The reads of a failed attempt must not count.
            before = reads.copy()
            if follow(node.operands[0], starts):
                return True
            reads.subtract(reads - before)
            return follow(node.operands[1], starts)

        carry = self.carries[k]
        if not follow(self.region.results[k], {carry}):
            return False
        # Any use that the search did not pass through would see the flag.
        return all(reads[value] == self.uses[value] for value in (carry, *+reads))

    def follows_extreme(self, k: int, best: int) -> _Extreme | None:
        """How flag `k` depends on the carry at `best`, if it changes just when that is beaten."""
        found: set[_Extreme] = set()
        # Pairs of the flag and the extreme, as they pass through inner loops and branches together.
        in_step: set[tuple[Operand, Operand]] = {(self.carries[k], self.carries[best])}

        def follow(pair: tuple[Operand, Operand]) -> bool:
            node = self.definitions.get(pair[0])
            if pair in in_step or node is None or node is not self.definitions.get(pair[1]):
                return pair in in_step
            if not isinstance(node.op, ops.Loop | ops.Branch):
                return False
            edge, (i, j) = ops.boundary(node), map(node.results.index, pair)
            yields = [(values[i], values[j]) for values in edge.yields]
            if edge.feeds_back:
                in_step.add((edge.params[i], edge.params[j]))
                yields.append((edge.inputs[i], edge.inputs[j]))
            elif self.is_invariant(yields[0][0]) and (test := self.test(node, *yields)):
                # The first arm takes a new extreme and sets the flag. The other must keep both.
                value, _ = yields.pop(0)
                found.add(_Extreme(best, test, value))
            if all(map(follow, yields)):
                in_step.add(pair)
            return pair in in_step

        is_tied = follow((self.region.results[k], self.region.results[best]))
        return found.pop() if is_tied and len(found) == 1 else None

    def extremes(self, flags: Sequence[int]) -> dict[int, _Extreme]:
        """The flags that follow an extreme, by position."""
        numbers = [j for j, v in enumerate(self.carries) if not v.shape and v.dtype.kind in "iuf"]
        return {k: found for k in flags for j in numbers if (found := self.follows_extreme(k, j))}

    def test(self, branch: Node, *yields: tuple[Operand, Operand]) -> str | None:
        """The strict comparison that the first arm's value has won against the second's."""
        node, rivals = self.definitions.get(branch.operands[0]), tuple(v for _, v in yields)
        if node is None or node.op not in (ops.Ufunc("less"), ops.Ufunc("greater")):
            return None
        tests = {rivals: node.op.name, rivals[::-1]: analysis.MIRRORED[node.op.name]}
        return tests.get(node.operands)

    def is_invariant(self, value: Operand) -> bool:
        return self.invariant_nodes(value) is not None

    def invariant_nodes(self, value: Operand) -> list[Node] | None:
        """The nodes that compute a value, if they could run before the loop."""
        if value not in self.inside:
            return []
        node = self.definitions.get(value)
        if node is None or value.shape or not isinstance(node.op, ops.Elementwise | ops.SizeOf):
            return None
        parts = [self.invariant_nodes(use) for use in analysis.by_age(node.uses)]
        if None in parts:
            return None
        return list(dict.fromkeys([*(each for part in parts for each in part or ()), node]))


class _Flags(Rewriter):
    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        if not (flags := _flags(node)):
            return None
        # The rewriting of inner loops shows some patterns and hides others, so look at both forms.
        builder, body, before = self.builder, _Body(node), _Body(self.originals[-1])
        edge, extremes = ops.boundary(node), body.extremes(flags)
        extremes |= {k: e for k, e in before.extremes(flags).items() if isinstance(e.value, Const)}
        known, neutral, sticky = dict[int, Operand](), Renaming(), dict[int, str]()
        for k in (k for k in flags if k not in extremes):
            if (last := self.last_value(body, edge.carries[k])) is not None:
                count = ops.size(builder, edge.extents[0])
                runs = ops.ufunc(builder, "greater", count, Const(0, ir.INT64))
                known[k] = ops.select(builder, runs, last, edge.inputs[k])
            elif final := next((each for each in _OPERATORS if before.is_sticky(k, each)), None):
                neutral.bind(body.carries[k], Const(not final.value, BOOL))
                sticky[k] = _OPERATORS[final]
        results: list[Operand] = list(self.keep(_with_reductions(node, neutral, sticky)))
        for k, (j, test, value) in extremes.items():
            moved = ops.ufunc(builder, test, results[j], edge.inputs[j])
            known[k] = ops.select(builder, moved, self.hoisted(body, value), edge.inputs[k])
        return [known.get(k, result) for k, result in enumerate(results)]

    def hoisted(self, body: _Body, value: Operand) -> Operand:
        """A copy of an invariant value, computed outside the loop."""
        region = Region((), body.invariant_nodes(value) or (), [value])
        return ir.Cloning().inline(self.builder, region)[0]

    def last_value(self, body: _Body, flag: ops.Carry) -> Operand | None:
        """What a flag is after any number of iterations but 0, if that is known beforehand."""
        if body.is_invariant(flag.yielded):
            return self.hoisted(body, flag.yielded)
        # An inner loop's `select runs, value, flag` does nothing more the second time.
        node = body.definitions.get(flag.yielded)
        if node is None or node.op != ops.Select():
            return None
        runs, value, otherwise = node.operands
        if otherwise is not flag.param or not all(map(body.is_invariant, (runs, value))):
            return None
        runs, value = self.hoisted(body, runs), self.hoisted(body, value)
        return ops.select(self.builder, runs, value, flag.initial)


def _with_reductions(loop: Node, neutral: Renaming, sticky: dict[int, str]) -> Node:
    """The body starts each sticky flag at its neutral value, and combines the outcome with it."""
    if not sticky:
        return loop
    body, carries = loop.body, ops.boundary(loop).params
    nodes, results = list(map(neutral.node, body.nodes)), list(neutral.operands(body.results))
    for k, function in sticky.items():
        operands, combined = [carries[k], results[k]], Var(Type(BOOL))
        nodes.append(Node(ops.Ufunc(function), operands, [combined], location=loop.location))
        results[k] = combined
    return loop.replace(regions=[Region(body.params, nodes, results)])
