"""Versions loop nests: one test before a nest selects between a copy without checks and itself.

The fast copy runs only if none of the checks that it lacks would fail. Otherwise the original nest
runs, so every error, and every write before it, is as it was.

    %r: f64[%m] = for [%n] %y                     %0: bool = less_equal %n, %m
      (%i: i64, %a: f64[%m]) {                    %r: f64[%m] = branch %0
        %0: i64 = check_index<axis=0> [%m] %i       {
        %1: f64[%m] = update %a[%0], %x      ->       %1: f64[%m] = for [%n] %y
        yield %1                                        ... update %a[%i], %x
      }                                             }
                                                    {
                                                      %2: f64[%m] = for<cold=True> [%n] %y
                                                        ... the original body
                                                    }

The original is `cold`, and so cheap to compile and slow to run, only if the test fails just when an
error is certain, or an integer is close to overflow. A test that may fail in a correct program, as
for an index that wraps around, leaves the original as fast as it was. That doubles the time to
compile, so it is made only where it frees a whole nest of checks.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from qiln import analysis, ops
from qiln.analysis.bounds import Bounds, System
from qiln.ir import TRUE, Cloning, Effect, Node, Operand, Program, Region, Var
from qiln.optimize.checks.failures import Failures
from qiln.optimize.checks.guards import Guard
from qiln.optimize.checks.removal import Unchecking, counted, is_or_are
from qiln.optimize.checks.roots import has_loop, may_be_root
from qiln.optimize.core import eliminate_dead_code

MAX_WARM_NODES, MAX_SYSTEMS = 150, 40
"""The largest nest whose second copy is not cold, and the longest test."""


class _Version(NamedTuple):
    failures: Failures
    dropped: list[Node]
    systems: list[System]
    is_cold: bool


def with_versioned_nests(program: Program, checks: Collection[Node]) -> Program:
    bounds, versions = Bounds(program, checks), dict[Node, _Version]()

    def search(region: Region, left: Collection[Node], is_inner: bool) -> None:
        for node in filter(bounds.holders.__contains__, region.nodes):
            rest = left
            if may_be_root(node, left) and (version := _plan(bounds, node, left, is_inner)):
                versions[node], rest = version, set(left).difference(version.dropped)
            for inner in node.regions:
                search(inner, rest, is_inner or node in versions)

    search(program.body, checks, False)
    if not versions:
        return program
    return eliminate_dead_code(_Versioning(bounds, versions).program(program))


def _plan(bounds: Bounds, loop: Node, checks: Collection[Node], is_inner: bool) -> _Version | None:
    """`is_inner` tells that the loop lies in the fast copy of another."""
    inside = list(loop.body.walk())
    if is_inner and not has_loop(inside):
        return None
    failures = Failures(bounds, loop, checks)
    found, known = failures.found, failures.outer

    def weakest(systems: Iterable[System]) -> list[System]:
        kept: list[System] = []
        for system in dict.fromkeys(systems):
            if not any(system.implies(other, known) for other in kept):
                kept = [*(other for other in kept if not other.implies(system, known)), system]
        return kept

    systems = weakest(s for each in found.values() if each.is_certain for s in each.systems)
    # A check that is not sure to be reached may yet be covered by the test for the others.
    dropped = [
        check
        for check, each in found.items()
        if each.is_certain or all(any(s.implies(t, known) for t in systems) for s in each.systems)
    ]
    raising = [
        n
        for n in inside
        if Effect.RAISES in n.op.effects and (n in checks or n not in bounds.holders)
    ]
    if (
        len(dropped) < len(found) == len(raising)
        and has_loop(inside)
        and len(inside) <= MAX_WARM_NODES
    ):
        every = weakest(system for each in found.values() for system in each.systems)
        if len(every) <= MAX_SYSTEMS:
            return _Version(failures, list(found), every, is_cold=False)
    if not dropped or len(systems) > MAX_SYSTEMS:
        return None
    # The copy must pay for itself: in a scalar loop, or by freeing the nest for other passes.
    is_free = len(dropped) == len(raising) and (
        has_loop(inside) or any(map(analysis.targets, inside))
    )
    for inner, count in Counter(found[check].loop for check in dropped).items():
        total = sum(node in checks for node in inner.body.walk())
        if is_free or not systems or (analysis.is_leaf(inner) and 2 * count >= total):
            return _Version(failures, dropped, systems, is_cold=True)
    return None


def _cold(node: Node) -> Node:
    if not node.regions or isinstance(node.op, ops.Kernel):
        return node
    regions = [Region(r.params, list(map(_cold, r.nodes)), r.results) for r in node.regions]
    op = replace(node.op, cold=True) if isinstance(node.op, ops.Loop) else node.op
    return node.replace(op=op, regions=regions)


class _Versioning(Unchecking):
    def __init__(self, bounds: Bounds, versions: dict[Node, _Version]) -> None:
        super().__init__(bounds, set())
        self.versions = versions
        self.wrapped: dict[Node, Operand] = {}
        """The invariant indices of the fast copies, as they are after wrapping around."""

    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        index = self.wrapped.get(self.originals[-1])
        return super().rewrite(node) if index is None else [index]

    def early(self, var: Var, inside: Collection[Var], copies: Cloning) -> Operand:
        """A value as it can be had before the nest. One from `inside` is computed once more."""
        if var not in inside:
            copies.bind(var, self.renaming.operand(var))
        elif var not in copies.values:
            node = self.bounds.definitions[var]
            for use in analysis.by_age(node.uses):
                self.early(use, inside, copies)
            if isinstance(node.op, ops.Checked):
                node = node.replace(op=ops.Ufunc(node.op.function))
            copies.bind_all(node.results, self.builder.add(copies.node(node)))
        return copies.operand(var)

    def visit(self, node: Node) -> None:
        if (version := self.versions.get(node)) is None:
            return super().visit(node)
        builder, failures, copies = self.builder, version.failures, Cloning()
        builder.location, count = node.location, len(version.dropped)
        remark = f"{counted(count)} {is_or_are(count)} made once, before the loop"
        self.remarks.append((node.location, remark))

        def early(var: Var) -> Operand:
            return self.early(var, failures.inside, copies)

        def fast() -> Sequence[Operand]:
            for check in (each for each in failures.wrapping if each in version.dropped):
                assert isinstance(check.op, ops.CheckIndex)
                for use in analysis.by_age(check.uses):
                    early(use)
                self.wrapped[check] = check.op.unchecked(builder, copies.node(check))
            self.dropped.update(version.dropped)
            Unchecking.visit(self, own)
            return self.renaming.operands(own.results)

        passes = Guard(builder, failures.outer, early).none_holds(version.systems)
        own = node.replace(results=Cloning().define(node.results))
        self.bounds.holders.add(own)
        if passes == TRUE:
            return self.renaming.bind_all(node.results, fast())
        # The second copy is made first, while the renaming knows nothing of the nest's own values.
        uses = analysis.by_age(node.uses)
        original = Cloning(uses, self.renaming.operands(uses)).node(node)
        original = _cold(original) if version.is_cold else original
        with builder.inside() as block:
            arms = [block.region((), fast()), Region((), [original], original.results)]
        results = self.renaming.define(node.results)
        builder.keep(Node(ops.Branch(), [passes], results, (), arms, node.location))
