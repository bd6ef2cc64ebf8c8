"""Walks a program in order, and notes what is known of its integers before each node.

An integer is either a *formula*, which is a size in older values that equals it exactly, or an atom
of its own with some bounds. Facts come from loop counts, the conditions of branches, checks that
have passed, the meaning of `%`, `&`, `min` and the like, and small dtypes.

A loop's invariants are found as in Houdini: guess some, assume them all, drop those that the next
iteration may break, and walk the loop again until none is dropped.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

from qiln import ops
from qiln.analysis.bounds.conditions import Case, Conditions
from qiln.analysis.bounds.guesses import Guesses, Uses
from qiln.analysis.bounds.inequalities import Inequalities, Origin, atoms_of, is_unwieldy
from qiln.ir import (
    BOOL,
    INDEX,
    INT64_MAX,
    INT64_MIN,
    MAX_ELEMENTS,
    ZERO,
    Atom,
    Compound,
    Node,
    Operand,
    Program,
    Region,
    Size,
    Var,
    size_of,
)

_ARITHMETIC = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
_MAX_NESTING = 4
"""A size with quotients and clamps nested deeper than this is no formula."""
_MAX_RETRIES = 3
"""After so many walks with a wrong guess, a loop gets no more guesses."""


def is_check(node: Node) -> bool:
    return isinstance(node.op, ops.Check | ops.CheckIndex | ops.Checked)


class Bounds:
    """The analysis of a program, as far as is needed for `questions` about some of its nodes."""

    def __init__(self, program: Program, questions: Collection[Node]) -> None:
        self.before: dict[Node, Inequalities] = {}
        """What is known as each node starts."""
        self.formulas: dict[Atom, Size] = {}
        self.same: dict[Var, Operand] = {}
        """The results that always equal one of their operands."""
        self.extremes: dict[Atom, tuple[Size, Size, int]] = {}
        """The atoms that are the greater (1) or the lesser (-1) of two sizes."""
        self.definitions: dict[Operand, Node] = {}
        """The node of each result, and the loop of each counter and carry."""
        self.holders: set[Node] = set()
        """The nodes that are questions, or have one inside."""

        self._visits = Counter[Node]()
        self._homes: dict[Operand, Region] = {}
        self._around: dict[Node, tuple[Region, ...]] = {}
        self._index((program.body,), questions)
        self._uses = Uses(questions, self.definitions)
        self.conditions = Conditions(self.definitions, self.formula)
        self._checked: list[set[Size]] = []
        """For each region around the node at hand, the sizes that have passed an overflow check."""
        self._dropped: set[tuple[Node, Size]] = set()
        self._retries = Counter[Node]()

        facts = self._define(Inequalities(), [*program.sizes, *program.body.params])
        nodes = program.body.nodes
        last = max((k for k, node in enumerate(nodes) if node in self.holders), default=-1)
        self._region(Region((), nodes[: last + 1], ()), facts)

    def _index(self, regions: tuple[Region, ...], questions: Collection[Node]) -> bool:
        """Look through the last of these nested regions, and tell whether it holds a question."""
        found, region = False, regions[-1]
        self._homes.update(dict.fromkeys(region.params, region))
        for node in region.nodes:
            for result in node.results:
                self.definitions[result], self._homes[result] = node, region
            if not node.results:
                self._visits[node] += 1
            is_holder = node in questions
            if node.regions and isinstance(node.op, ops.ControlFlow):
                if isinstance(node.op, ops.Loop):
                    self.definitions.update(dict.fromkeys(node.body.params, node))
                    self._around[node] = regions
                for inner in node.regions:
                    is_holder |= self._index((*regions, inner), questions)
            if is_holder:
                self.holders.add(node)
                found = True
        return found

    def stands_once(self, node: Node) -> bool:
        """A node without results may stand in two places, and then nothing is known of it."""
        return self._visits.get(node, 1) == 1

    def is_visible(self, value: Var, loop: Node) -> bool:
        """Whether a loop could use an earlier value. Facts also mention those of closed arms."""
        return value not in self._homes or self._homes[value] in self._around[loop]

    def formula(self, value: Operand) -> Size:
        """An i64 scalar in terms of atoms."""
        return self.formulas.get(value) or size_of(value)  # type: ignore[arg-type]

    def expanded(self, size: Size) -> Size:
        return size if size.leaves.isdisjoint(self.formulas) else size.substitute(self.formulas)

    def exact_result(self, node: Node) -> Size | None:
        """What integer arithmetic would give with unlimited bits, if that is a polynomial."""
        assert isinstance(node.op, ops.Ufunc | ops.Checked)
        function, sizes = node.op.function, list(map(self.formula, node.operands))
        if function in _ARITHMETIC:
            return _if_small(_ARITHMETIC[function](*sizes))
        if function == "left_shift" and sizes[1].constant in range(63):
            return sizes[0] * (1 << sizes[1].offset)
        return -sizes[0] if function == "negative" else None

    def decided(self, facts: Inequalities, condition: Operand, truth: bool) -> bool:
        """Whether a boolean is sure to have this truth."""
        return all(_refutes(facts, case) for case in self.conditions.cases(condition, not truth))

    def cannot_fail(self, check: Node) -> bool:
        """For an index, this also means that it does not wrap around."""
        facts = self.before[check]
        if isinstance(check.op, ops.Check):
            return self.decided(facts, check.operands[0], True)
        if isinstance(check.op, ops.Checked):
            return (result := self.exact_result(check)) is not None and facts.fits(result)
        room = self.expanded(check.sizes[0]) - 1 - self.formula(check.operands[0])
        return check.result in self.same and facts.proves(room)

    def _assume(self, facts: Inequalities, condition: Operand, truth: bool) -> Inequalities:
        cases = self.conditions.cases(condition, truth)
        if len(cases) > 1:
            cases = [case for case in cases if not _refutes(facts, case)]
        if not cases:
            return facts.given(Size.of(-1))
        first, *others = cases
        found = [fact for fact in first.facts if all(fact in case.facts for case in others)]
        # Where it is known which arm of a branch has run, so are the results of that branch.
        for branch, k in (arm for arm in first.arms if all(arm in case.arms for case in others)):
            for result, value in self._integers(branch.results, branch.regions[k].results).items():
                found += [Size.of(result) - value, value - Size.of(result)]
        return facts.given(*found)

    def _integers(self, variables: Sequence[Var], values: Sequence[Operand]) -> dict[Atom, Size]:
        pairs = zip(variables, values, strict=True)
        return {var: self.formula(value) for var, value in pairs if var.type == INDEX}

    def _define(self, facts: Inequalities, variables: Iterable[Var]) -> Inequalities:
        """Give new integers their ages. One that is the length of an axis has a range too."""
        lengths: list[Atom] = []
        for var in variables:
            if var.shape:
                lengths += [size.atom for size in var.shape if isinstance(size.atom, Var)]
            elif var.type == INDEX:
                facts.age(var)
        return facts.between(lengths, 0, MAX_ELEMENTS) if lengths else facts

    def _region(self, region: Region, facts: Inequalities) -> Inequalities:
        """Gives what is known at its end."""
        self._checked.append(set())
        for node in region.nodes:
            self.before[node] = facts if self.stands_once(node) else Inequalities()
            op = node.op
            if node.regions:
                facts = self._nested(node, facts)
            elif isinstance(op, ops.Check):
                facts = self._assume(facts, node.operands[0], True)
            elif len(node.results) == 1 and (result := node.results[0]).type == INDEX:
                # An earlier walk may have assumed more.
                for table in (self.formulas, self.same, self.extremes, facts.origins):
                    table.pop(result, None)
                facts.age(result)
                facts = self._integer(node, result, facts)
            elif len(node.results) > 1:
                facts = self._define(facts, node.results)
                if op == ops.Draw("integers") and not node.results[-1].shape:
                    drawn, (low, high) = Size.of(node.results[-1]), node.operands[-2:]
                    facts = facts.given(drawn - self.formula(low), self.formula(high) - drawn)
        self._checked.pop()
        return facts

    def _nested(self, node: Node, facts: Inequalities) -> Inequalities:
        origins: list[Origin] = []
        is_needed = node in self.holders or self._is_relevant(node)
        if isinstance(node.op, ops.Branch) and (is_needed or self._gives_truth(node)):
            selector = node.operands[0]
            for k, arm in enumerate(node.regions):
                known = self._assume(facts, selector, k == 0) if selector.dtype == BOOL else facts
                known = self._region(arm, known)
                origins.append(Origin(self._integers(node.results, arm.results), known))
        elif isinstance(node.op, ops.Loop) and is_needed:
            last = self._loop(node, facts)
            # A result is the initial value, or what the last iteration has yielded.
            origins = [Origin(self._integers(node.results, node.operands))]
            origins.append(Origin(self._integers(node.results, node.body.results), last))
        elif isinstance(node.op, ops.Recursion) and node in self.holders:
            self._region(node.body, self._define(facts, node.body.params))
        facts = self._define(facts, node.results)
        for result in origins[0].values if origins else ():
            facts = _one_of(facts, result, origins)
        return facts

    def _is_relevant(self, node: Node) -> bool:
        return any(var.type == INDEX and var in self._uses.relevant for var in node.results)

    def _gives_truth(self, branch: Node) -> bool:
        """Whether it may be an `and` or an `or` of tests on integers that it computes itself."""
        tests = (self.definitions.get(value) for arm in branch.regions for value in arm.results)
        return any(
            test and test.operands and test.results[0].dtype == BOOL and _may_count(test)
            for test in tests
        )

    def _loop(self, loop: Node, facts: Inequalities) -> Inequalities:
        """Gives what is known at the end of an iteration."""
        edge, (counter, *params) = ops.boundary(loop), loop.body.params
        inside = self._define(facts, loop.body.params).between([counter], 0, INT64_MAX - 1)
        guesses = self._guesses(loop)
        if edge.controls and guesses:
            inside = self._assume(inside, edge.inputs[0], True)
        first = self._integers(params, edge.inputs) | {counter: ZERO} if guesses else {}
        limits = [self.expanded(size.unclamped()) - 1 - Size.of(counter) for size in edge.extents]
        inside = inside.given(*limits)
        guesses = [guess for guess in guesses if inside.proves(guess.substitute(first))]
        while True:
            last = self._region(loop.body, inside.given(*guesses))
            if not guesses:
                return last
            again = self._assume(last, edge.yields[0][0], True) if edge.controls else last
            following = self._integers(params, edge.yields[0]) | {counter: Size.of(counter) + 1}
            kept = [guess for guess in guesses if again.proves(guess.substitute(following))]
            if len(kept) == len(guesses):
                return last
            # A guess that fails now fails in any later walk, where less is assumed.
            self._dropped.update((loop, guess) for guess in guesses if guess not in kept)
            self._retries[loop] += 1
            guesses = kept if self._retries[loop] < _MAX_RETRIES else []
            self.conditions = Conditions(self.definitions, self.formula)

    def _guesses(self, loop: Node) -> list[Size]:
        carries = [c for c in ops.boundary(loop).carries if c.param.type == INDEX]
        carries = [carry for carry in carries if carry.param in self._uses.relevant]
        if not carries or self._retries[loop] >= _MAX_RETRIES:
            return []
        guesses = Guesses(loop, self.definitions, self.expanded)
        found = [guess for carry in carries for guess in guesses.from_steps(carry, self._uses)]
        found += guesses.from_condition() if guesses.edge.controls else ()
        return [guess for guess in dict.fromkeys(found) if (loop, guess) not in self._dropped]

    def _integer(self, node: Node, result: Var, facts: Inequalities) -> Inequalities:
        """Give an i64 scalar its formula or its bounds."""
        op, operands, own = node.op, node.operands, Size.of(result)
        if isinstance(op, ops.SizeOf):
            # With `checks=False` a size may wrap around, as in a hash.
            size = _if_small(self.expanded(node.sizes[0]))
            if size and (any(size in each for each in self._checked) or facts.fits(size)):
                self.formulas[result] = size
        elif isinstance(op, ops.CheckIndex):
            index, length = self.formula(operands[0]), self.expanded(node.sizes[0])
            if facts.proves(index):
                return self._equals(result, operands[0], facts).given(length - 1 - index)
            return facts.given(own, length - 1 - own, length - 1 - index, index + length)
        elif isinstance(op, ops.Checked):
            if size := self.exact_result(node):
                self.formulas[result] = size
                self._checked[-1].add(size)
            elif op.function != "subtract" and facts.proves(*map(self.formula, operands)):
                return facts.given(own)
        elif isinstance(op, ops.Convert) and (kind := operands[0].dtype.kind) in "biu":
            bits = 1 if kind == "b" else 8 * operands[0].dtype.itemsize
            low = -(1 << bits - 1) if kind == "i" else 0
            return facts.between([result], low, low + (1 << bits) - 1) if bits < 64 else facts
        elif isinstance(op, ops.Select):
            return self._select(node, facts)
        elif isinstance(op, ops.Ufunc) and operands[0].type == INDEX:
            return self._ufunc(node, op.function, facts)
        return facts

    def _equals(self, result: Var, operand: Operand, facts: Inequalities) -> Inequalities:
        self.same[result], self.formulas[result] = operand, self.formula(operand)
        return facts

    def _select(self, node: Node, facts: Inequalities) -> Inequalities:
        (condition, *values), result = node.operands, node.result
        origins = []
        for truth, value in zip((True, False), values, strict=True):
            if self.decided(facts, condition, truth):
                return self._equals(result, value, facts)
            cases = self.conditions.cases(condition, truth)
            assumed = cases[0].facts if len(cases) == 1 else ()
            origins.append(Origin({result: self.formula(value)}, None, assumed))
        a, b = map(self.formula, values)
        if len(tests := origins[0].assumed) == len(origins[1].assumed) == 1:
            for sign in (1, -1):
                # The two tests must be opposites, with no other condition beside them.
                is_alone = tests[0] + origins[1].assumed[0] == -1
                if is_alone and (tests[0] - (a - b) * sign).constant in (0, -1):
                    return self._extreme(result, values, sign, facts)
        return _one_of(facts, result, origins)

    def _extreme(
        self, result: Var, values: Sequence[Operand], sign: int, facts: Inequalities
    ) -> Inequalities:
        a, b = map(self.formula, values)
        gap, own = (a - b) * sign, Size.of(result)
        for value, lead in zip(values, (gap, -gap), strict=True):
            if facts.proves(lead):
                return self._equals(result, value, facts)
        self.extremes[result] = a, b, sign
        origins = [Origin({result: a}, None, [gap]), Origin({result: b}, None, [-gap])]
        return _one_of(facts, result, origins).given((own - a) * sign, (own - b) * sign)

    def _ufunc(self, node: Node, function: str, facts: Inequalities) -> Inequalities:
        result, own = node.result, Size.of(node.result)
        a, b = self.formula(node.operands[0]), self.formula(node.operands[-1])
        if function in ("minimum", "maximum"):
            return self._extreme(result, node.operands, 1 if function == "maximum" else -1, facts)
        if function == "remainder" and facts.proves(b - 1 - a, a):
            return self._equals(result, node.operands[0], facts)
        if function == "right_shift" and b.constant in range(63):
            function, b = "floor_divide", Size.of(1 << b.offset)
        is_quotient = function == "floor_divide" and (b.constant or 0) > 0
        size = _if_small(a // b) if is_quotient else self.exact_result(node)
        if size and (is_quotient or facts.fits(size)):
            self.formulas[result] = size
        elif function in _BOUNDS:
            return facts.given(*_BOUNDS[function](facts.proves, own, a, b))
        return facts


_BOUNDS: dict[str, Callable[[Callable[..., bool], Size, Size, Size], list[Size]]] = {
    "remainder": lambda holds, x, a, b: (
        [x, b - 1 - x, *([a - x] if holds(a) else [])] if holds(b - 1) else []
    ),
    "floor_divide": lambda holds, x, a, b: [x, a - x] if holds(a, b) else [],
    "right_shift": lambda holds, x, a, b: [x, a - x] if holds(a) else [],
    "bitwise_and": lambda holds, x, a, b: [f for y in (a, b) if holds(y) for f in (x, y - x)],
    "bitwise_or": lambda holds, x, a, b: [x - a, x - b, a + b - x] if holds(a, b) else [],
    "bitwise_xor": lambda holds, x, a, b: [x, a + b - x] if holds(a, b) else [],
    "absolute": lambda holds, x, a, b: [x, x - a, x + a] if holds(a - INT64_MIN - 1) else [],
}
"""The facts about the result `x` of a ufunc on `a` and `b`, given a prover."""


def _may_count(test: Node) -> bool:
    return test.operands[0].dtype.kind in "bi"


def _if_small(size: Size) -> Size | None:
    return None if is_unwieldy(size) or _nesting(size) > _MAX_NESTING else size


def _nesting(size: Size) -> int:
    inner = (part for a in atoms_of(size) if isinstance(a, Compound) for part in a.parts)
    return 1 + max(map(_nesting, inner), default=0)


def _refutes(facts: Inequalities, case: Case) -> bool:
    return facts.is_impossible or any(facts.proves(-fact - 1) for fact in case.facts)


def _one_of(facts: Inequalities, atom: Atom, origins: Sequence[Origin]) -> Inequalities:
    facts.origins[atom] = origins
    lows, highs = zip(*((o.facts or facts).interval(o.values[atom]) for o in origins), strict=True)
    return facts.between([atom], min(lows), max(highs))
