"""For each check in a loop nest, the values from before the nest that may make it fail.

A check fails if there is an iteration that reaches it and breaks its condition. Eliminating the
counters from those inequalities leaves a few `System`s, and the check passes if none of them holds.
The answer is *certain* if a system that holds means an error. It is not where an index may wrap
around, or where the data decide whether the check is reached.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from qiln import ops
from qiln.analysis import defined_in, expand, leaves_of
from qiln.analysis.bounds import Bounds, Case, Projection, System, atoms_of, is_check
from qiln.ir import BOOL, INT64_MAX, INT64_MIN, Atom, Compound, Node, Operand, Region, Size, Var

_MAX_PATHS = 4
_TYPICAL = 1000
"""A test that is not certain is worth making only if it passes when all values are this."""


class Failure(NamedTuple):
    systems: list[System]
    is_certain: bool
    loop: Node
    """The innermost loop around the check."""


class _Reach(NamedTuple):
    """Code runs only if one of these paths holds. If `is_exact`, it then runs for sure."""

    paths: Sequence[System]
    is_exact: bool


class Failures:
    """`found` has the checks whose failure can be told before the loop starts."""

    def __init__(self, bounds: Bounds, loop: Node, checks: Collection[Node]) -> None:
        self.bounds, self.checks, self.outer = bounds, checks, bounds.before[loop]
        self.root, self.inside = loop, defined_in(loop.body)
        self.varies = cache(self._varies)
        self.found: dict[Node, Failure] = {}
        self.wrapping: list[Node] = []
        """The checks among them of an invariant index, which may be negative."""
        self._loop(loop, _Reach([System(())], True))

    def _varies(self, value: Atom) -> bool:
        """False if it is defined before the loop, or could be."""
        if isinstance(value, Compound):
            return any(map(self.varies, Size.of(value).leaves))
        assert isinstance(value, Var)
        if value not in self.inside:
            return not self.bounds.is_visible(value, self.root)
        node = self.bounds.definitions[value]
        is_pure = isinstance(node.op, ops.Elementwise | ops.SizeOf | ops.Checked)
        # NumPy refuses an integer to a negative power, so that cannot be computed on spec.
        if (
            not is_pure
            or value.shape
            or (node.op.name.endswith("power") and value.dtype.kind != "f")
        ):
            return True
        return any(map(self.varies, node.uses))

    def _is_invariant(self, operand: Operand) -> bool:
        return not (isinstance(operand, Var) and self.varies(operand))

    def _cases(self, condition: Operand, truth: bool) -> list[Case]:
        cases = self.bounds.conditions.cases(condition, truth)
        if isinstance(condition, Var) and cases and not self.varies(condition):
            # Its parts are of use only if they can be had before the loop too.
            parts = leaves_of(cases[0].facts).union(value for value, _ in cases[0].opaque)
            if len(cases) > 1 or any(map(self.varies, parts)):
                return [Case(opaque=((condition, truth),))]
        return cases

    def _narrowed(self, reach: _Reach, cases: Sequence[Case]) -> _Reach:
        paths, is_exact = [], reach.is_exact
        for case in cases:
            opaque = tuple(each for each in case.opaque if not self.varies(each[0]))
            is_exact &= len(opaque) == len(case.opaque)
            paths += [System(p.facts + case.facts, p.opaque + opaque) for p in reach.paths]
        return _Reach(list(dict.fromkeys(paths)), is_exact)

    def _loop(self, loop: Node, reach: _Reach) -> None:
        edge = ops.boundary(loop)
        counter = Size.of(edge.counter)
        limits = [self.bounds.expanded(size.unclamped()) - 1 - counter for size in edge.extents]
        paths, is_exact = self._narrowed(reach, [Case((counter, *limits))])
        self._region(loop.body, loop, _Reach(paths, is_exact and not edge.controls))

    def _region(self, region: Region, loop: Node, reach: _Reach) -> None:
        for node in filter(self.bounds.holders.__contains__, region.nodes):
            if isinstance(node.op, ops.Loop):
                self._loop(node, reach)
            elif isinstance(node.op, ops.Branch):
                for k, arm in enumerate(node.regions):
                    inner = unsure = _Reach(reach.paths, False)
                    if node.operands[0].dtype == BOOL:
                        inner = self._narrowed(reach, self._cases(node.operands[0], k == 0))
                    self._region(arm, loop, inner if len(inner.paths) <= _MAX_PATHS else unsure)
            elif is_check(node) and node in self.checks and self.bounds.stands_once(node):
                self._check(node, loop, reach)

    def _violations(self, check: Node) -> Iterator[tuple[Case, bool]]:
        """The cases that the fast nest must not meet, and whether each is an error."""
        bounds, operand = self.bounds, check.operands[0]
        if isinstance(check.op, ops.Check):
            yield from ((case, True) for case in self._cases(operand, False))
        elif isinstance(check.op, ops.CheckIndex):
            index, length = (
                self._unwrapped(bounds.formula(operand)),
                bounds.expanded(check.sizes[0]),
            )
            if self._wraps(check):
                yield Case((-index - length - 1,)), True
            elif not bounds.before[check].proves(index):
                yield Case((-index - 1,)), False
            yield Case((index - length,)), True
        elif (result := bounds.exact_result(check)) is None:
            yield Case(), False
        else:
            # An operand equals its polynomial only if that fits too.
            operands = (x for x in map(bounds.formula, check.operands) if self._unwrapped(x) != x)
            for size in map(self._unwrapped, (result, *operands)):
                for excess in (size - INT64_MAX - 1, INT64_MIN - 1 - size):
                    if not bounds.before[check].proves(-excess - 1):
                        yield Case((excess,)), True

    def _unwrapped(self, size: Size) -> Size:
        """A polynomial that the size equals modulo 2**64, and so equals if both fit in 64 bits."""
        return expand(size, self._wrapping_formulas)

    def _wrapping_formulas(self, size: Size) -> dict[Atom, Size]:
        formulas: dict[Atom, Size] = {}
        atoms = list(atoms_of(size))
        for atom in atoms if all(isinstance(atom, Var) for atom in atoms) else ():
            if isinstance(atom, Var) and atom in self.inside:
                node = self.bounds.definitions[atom]
                if isinstance(node.op, ops.SizeOf):
                    formulas[atom] = self.bounds.expanded(node.sizes[0])
        return formulas

    def _wraps(self, check: Node) -> bool:
        """Whether it is an index that may be negative, and that can be wrapped before the loop."""
        is_index = isinstance(check.op, ops.CheckIndex) and check.result not in self.bounds.same
        return is_index and all(map(self._is_invariant, check.uses))

    def _check(self, check: Node, loop: Node, reach: _Reach) -> None:
        systems, is_certain = [], True
        for case, is_error in self._violations(check):
            paths, is_exact = self._narrowed(reach, [case])
            projection = Projection(self.bounds, self.varies, self.bounds.before[check], self.outer)
            for facts, opaque in paths:
                if (found := projection.of(facts)) is None:
                    return
                new = [s for each in found if (s := self._unless_refuted(System(each, opaque)))]
                is_sharp = is_error and is_exact and projection.is_exact
                if any(not (s.facts or s.opaque) for s in new):
                    return
                if new and not (is_error and projection.is_exact):
                    # The test is of no use if it would fail whenever the check is reached.
                    reached = (projection.of(path.facts) or () for path in reach.paths)
                    always = {frozenset(each) for cases in reached for each in cases}
                    if any(map(_is_typical, new)) or always & set(map(frozenset, found)):
                        return
                systems += new
                is_certain &= is_sharp or not new
        self.found[check] = Failure(systems, is_certain, loop)
        if self._wraps(check):
            self.wrapping.append(check)

    def _unless_refuted(self, system: System) -> System | None:
        if any(self.outer.proves(-fact - 1) for fact in system.facts):
            return None
        return system._replace(facts=tuple(f for f in system.facts if not self.outer.proves(f)))


def _is_typical(system: System) -> bool:
    return not system.opaque and all(f.evaluate(lambda _: _TYPICAL) >= 0 for f in system.facts)
