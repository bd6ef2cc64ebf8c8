"""Removes the checks in loops that cannot fail, and the wrap-around of indices that need none.

Results and errors never change: a check goes only if `analysis/bounds/` proves that it passes.

    (%i: i64, %going: bool, %j: i64, %a: f64[%n]) {         (%i: i64, ...) {
      %0: i64 = checked_subtract %j, i64(1)                   %1: i64 = size [%j - 1]
      %1: i64 = size [%j - 1]                        ->       %3: f64 = view %a[%j - 1]
      %2: i64 = check_index<axis=0> [%n] %1                   ...
      %3: f64 = view %a[%2]

Here `%j` starts below `%n`, falls, and is positive whenever the loop goes on. Indices are written
out as sizes, and a clamp on a counter, as in the length of `a[:i]`, goes if its case is known.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from qiln import analysis, ops
from qiln.analysis.bounds import Bounds, atoms_of, is_check
from qiln.ir import ZERO, Atom, Clamp, Location, Node, Operand, Program, Region, Shape, Size, Var
from qiln.optimize.core import Rewriter, eliminate_dead_code


def without_needless_checks(program: Program, questions: Collection[Node]) -> Program:
    bounds = Bounds(program, questions)
    needless = {node for node in questions if is_check(node) and bounds.cannot_fail(node)}
    has_clamps = any(_clamps(node.sizes) for node in questions)
    if not (needless or has_clamps or any(r in bounds.same for n in questions for r in n.results)):
        return program
    rewriter = Unchecking(bounds, needless)
    rewritten = rewriter.program(program)
    if not rewriter.has_changed:
        return program
    lines: Counter[Location] = Counter(node.location for node in questions if node in needless)
    remarks = [
        (line, f"{counted(n)} cannot fail, and {is_or_are(n)} removed") for line, n in lines.items()
    ]
    return eliminate_dead_code(replace(rewritten, remarks=(*program.remarks, *remarks)))


def counted(checks: int) -> str:
    return "1 check" if checks == 1 else f"{checks} checks"


def is_or_are(count: int) -> str:
    return "is" if count == 1 else "are"


def _clamps(sizes: Shape) -> list[Clamp]:
    return [atom for size in sizes for atom in atoms_of(size) if isinstance(atom, Clamp)]


class Unchecking(Rewriter):
    """Leaves out the `dropped` checks. An index among them must not be negative."""

    def __init__(self, bounds: Bounds, dropped: set[Node]) -> None:
        super().__init__()
        self.bounds, self.dropped = bounds, dropped
        self.has_changed = False
        self.counters: list[Var] = []
        self.equals: dict[Atom, Size] = {}
        """What the checks so far in this region have shown some clamps to be."""

    def region(self, region: Region) -> Region:
        outer, self.equals = self.equals, dict(self.equals)
        rewritten = super().region(region)
        self.equals = outer
        return rewritten

    def visit(self, node: Node) -> None:
        op, holds_check = node.op, node in self.bounds.holders
        if node.regions and not (holds_check or self.counters):
            self.builder.keep(self.renaming.node(node))
            return
        if isinstance(op, ops.Check) and self.counters and node in self.bounds.before:
            self.note_equality(node)
        elif self.counters and node.sizes and node in self.bounds.before:
            node = self.without_clamps(node)
        if isinstance(op, ops.Loop) and op.cold:
            self.builder.keep(self.renaming.node(node))
        elif isinstance(op, ops.Loop):
            self.counters.append(ops.boundary(node).counter)
            super().visit(node)
            self.counters.pop()
        else:
            super().visit(node)

    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        original, op = self.originals[-1], node.op
        if original in self.dropped:
            self.has_changed = True
            if isinstance(op, ops.Checked):
                return [op.unchecked(self.builder, node)]
            return node.operands[: len(node.results)]
        if len(node.results) == 1 and (same := self.bounds.same.get(original.result)) is not None:
            self.has_changed = True
            if isinstance(op, ops.CheckIndex):
                self.keep(node)
            return [self.renaming.operand(same)]
        if isinstance(op, ops.View | ops.Update | ops.Loop | ops.Kernel):
            # A kernel's domain is left as it is, since the types of its results may repeat it.
            start = len(op.domain(node)) if isinstance(op, ops.Kernel) else 0
            sizes = (*node.sizes[:start], *map(self.written_out, node.sizes[start:]))
            return self.keep(node.replace(sizes=sizes)) if sizes != node.sizes else None
        return None

    def written_out(self, size: Size) -> Size:
        return analysis.written_out(size, self.definitions, _is_polynomial)

    def note_equality(self, check: Node) -> None:
        """After `check equal max(p, 0), q`, the clamp is `q`."""
        test = self.bounds.definitions.get(check.operands[0])
        if test and test.op == ops.Ufunc("equal") and len(check.sizes) == 2:
            gap = check.sizes[0] - check.sizes[1]
            cases = self.bounds.conditions.cases(check.operands[0], True)
            if len(cases) == 1 and self.bounds.expanded(gap) in cases[0].facts:
                gap = self.resolved(check, gap)
                if len(clamps := _clamps((gap,))) == 1:
                    sign = gap.coefficient(clamps[0])
                    if sign in (1, -1):
                        self.equals[clamps[0]] = Size.of(clamps[0]) - gap * sign

    def resolved(self, node: Node, size: Size) -> Size:
        """The size without the clamps on counters whose case is known where the node runs."""
        facts, found = self.bounds.before[node], dict[Atom, Size]()
        for clamp in _clamps((size,)):
            if clamp in self.equals:
                found[clamp] = self.equals[clamp]
            elif not clamp.parts[0].leaves.isdisjoint(self.counters):
                inner = self.bounds.expanded(clamp.parts[0])
                if facts.proves(inner):
                    found[clamp] = self.resolved(node, clamp.parts[0])
                elif facts.proves(-inner):
                    found[clamp] = ZERO
        return size.substitute(found) if found else size

    def without_clamps(self, node: Node) -> Node:
        """Types never change, so a domain that is a result's shape keeps its spelling."""
        op = node.op
        if not isinstance(op, ops.Loop | ops.Kernel | ops.View | ops.Update):
            return node
        fixed = {size for result in node.results for size in result.shape}
        sizes = tuple(size if size in fixed else self.resolved(node, size) for size in node.sizes)
        regions = node.regions
        if isinstance(op, ops.Kernel):
            steps = [
                step.replace(sizes=[self.resolved(node, size) for size in step.sizes])
                if _clamps(step.sizes)
                else step
                for step in node.body.nodes
            ]
            if any(a.sizes != b.sizes for a, b in zip(steps, node.body.nodes, strict=True)):
                regions = (Region(node.body.params, steps, node.body.results),)
        if sizes == node.sizes and regions is node.regions:
            return node
        self.has_changed = True
        return node.replace(sizes=sizes, regions=regions)


def _is_polynomial(size: Size) -> bool:
    return all(isinstance(atom, Var) for atom in atoms_of(size))
