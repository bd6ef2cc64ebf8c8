"""Works out before a time loop starts whether any of its checks could fail.

Tiles run later steps on some rows before earlier steps on others, so an error would find the arrays
in a state that they never have in Python. The checks stay in the loop, and it is tiled only if they
are sure to pass. That can be told for those that depend on sizes alone, and for indices that move
evenly with the step. An arm of a branch may have any others, if it is sure not to be taken. Checks
on other scalars, such as a source term that might overflow, are *rehearsed* by a loop of their own.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from qiln import analysis, ir, ops
from qiln.ir import FALSE, ZERO, Atom, Builder, Cloning, Node, Operand, Region, Size, Var
from qiln.optimize.stencils.blocks import TILES, Arithmetic, add_loop
from qiln.optimize.stencils.steps import Step, require

_MOST_STEPS, _SMALL = 1 << 31, 1 << 31
"""Sums and products of such numbers cannot overflow."""


def _add_unchecked(builder: Builder, cloning: Cloning, node: Node) -> None:
    copy = cloning.node(node)
    if isinstance(copy.op, ops.CheckIndex | ops.Checked):
        cloning.bind(node.result, copy.op.unchecked(builder, copy))
    else:
        cloning.bind_all(node.results, builder.add(copy))


def _has_formula(node: Node) -> bool:
    """Whether its results can be computed anywhere, without raising or reading memory."""
    return isinstance(node.op, ops.CheckIndex | ops.Checked) or all(
        isinstance(each.op, ops.Elementwise | ops.SizeOf | ops.Branch)
        and not any(result.shape for result in each.results)
        for each in ir.walk([node])
    )


class Preview:
    """Emits before the loop the values that are the same in every step.

    Sizes that change places are taken to be equal, which is among the `conditions`.
    """

    def __init__(self, step: Step, body: Region, math: Arithmetic) -> None:
        edge = step.edge
        self.math, self.counter, self.count = math, edge.counter, edge.extents[0]
        self.varying: set[Atom | Operand] = {edge.counter, *edge.params}
        self.definitions: dict[Atom | Operand, Node] = {}
        """The nodes that compute the same in every step, and have not been emitted yet."""
        self.formulas: dict[Atom, Size] = {}
        """The values that are a size in the counter."""
        self.skipped: list[Region] = []
        """The arms that are not taken if the conditions hold."""
        self.cloning = Cloning()
        self.conditions = [math.at_least(_MOST_STEPS, self.count)]
        lengths = step.lengths_at({k: min(turn[k] for turn in step.turns) for k in step.sources})
        for turn in step.turns:
            self.conditions += (math.equal(n, lengths[v]) for v, n in step.lengths_at(turn).items())
        for param in filter(lengths.__contains__, edge.params):
            self.cloning.bind(param, math.operand(lengths[param]))
            self.varying.remove(param)
        self.step, self.makers = step, analysis.definitions(body.nodes)
        self.rehearsed: list[Operand] = []
        """The conditions of the checks that change from step to step."""
        self.conditions.append(self.passes(body.nodes))
        self.needed = self.scalar_code(self.rehearsed)

    def is_known(self, values: Iterable[Atom | Operand]) -> bool:
        return self.varying.isdisjoint(values)

    def emit(self, values: Iterable[Atom | Operand]) -> None:
        """Compute these known values, and what they need."""
        wanted, todo = dict[Node, None](), [v for v in values if v in self.definitions]
        while todo:
            if (node := self.definitions[todo.pop()]) not in wanted:
                wanted[node] = None
                todo += (value for value in node.uses if value in self.definitions)
        for node in [node for node in dict.fromkeys(self.definitions.values()) if node in wanted]:
            for result in node.results:
                del self.definitions[result]
            _add_unchecked(self.math.builder, self.cloning, node)

    def value(self, operand: Operand) -> Operand:
        self.emit([operand])
        return self.cloning.operand(operand)

    def size(self, size: Size) -> Size:
        self.emit(size.leaves)
        return size.substitute(self.cloning.sizes)

    def passes(self, nodes: Sequence[Node]) -> Operand:
        """A condition under which these nodes raise nothing in any step."""
        conditions = []
        for node in nodes:
            has_formula = _has_formula(node)
            if has_formula and self.is_known(node.uses):
                self.definitions.update(dict.fromkeys(node.results, node))
            else:
                self.varying.update(node.results)
                if isinstance(node.op, ops.SizeOf):
                    self.formulas[node.result] = node.sizes[0].substitute(self.formulas)
            if isinstance(node.op, ops.Branch) and not has_formula:
                conditions.append(self.branch(node))
            elif node.effects:
                conditions.append(self.check(node))
            elif node.regions:
                self.varying.update(*map(analysis.defined_in, node.regions))
            if conditions and conditions[-1] == FALSE:
                return FALSE
        return self.math.all(conditions)

    def branch(self, node: Node) -> Operand:
        (selector,), arms = node.operands, [self.passes(arm.nodes) for arm in node.regions]
        if selector.dtype != ir.BOOL or not self.is_known([selector]) or arms[0] == arms[1]:
            return FALSE if FALSE in arms else self.math.all(arms)
        self.skipped += [arm for arm, each in zip(node.regions, arms, strict=True) if each == FALSE]
        return ops.select(self.math.builder, self.value(selector), *arms)

    def check(self, node: Node) -> Operand:
        op, operands = node.op, node.operands
        if isinstance(op, ops.Check) and self.is_known(operands[:1]):
            return self.value(operands[0])
        if isinstance(op, ops.Check) and operands[0] in self.makers:
            self.rehearsed.append(operands[0])
            return ir.TRUE
        if isinstance(op, ops.CheckIndex) and self.is_known(node.sizes[0].leaves):
            return self.within(operands[0], self.size(node.sizes[0]))
        if isinstance(op, ops.Checked) and op.function in ("add", "subtract", "multiply"):
            tests = [self.within(operand, Size.of(_SMALL)) for operand in operands]
            return FALSE if FALSE in tests else self.math.all(tests)
        return FALSE

    def within(self, value: Operand, bound: Size) -> Operand:
        """Whether `-bound <= value < bound` in every step."""
        line = analysis.affine_in(ir.size_of(value).substitute(self.formulas), self.counter)
        if line is None or line.step.constant is None or abs(line.step.constant) > _SMALL:
            return FALSE
        if not self.is_known(line.start.leaves):
            return FALSE
        ends, math = map(self.size, dict.fromkeys(line.ends(self.count))), self.math
        pairs = (pair for end in ends for pair in ((end, ZERO - bound), (bound - 1, end)))
        return math.all([math.at_least(*pair) for pair in pairs])

    def scalar_code(self, values: Sequence[Operand]) -> set[Operand]:
        """All that the values are computed from, in this step and in earlier ones."""
        edge, found, todo = self.step.edge, set[Operand](), list(values)
        while todo:
            if (value := todo.pop()) in found:
                continue
            found.add(value)
            if self.is_known([value]) or value is self.counter:
                continue
            if value in edge.params:
                require(not value.shape and value not in self.step.lengths)
                todo.append(edge.yields[0][edge.params.index(value)])
            else:
                require(_has_formula(self.makers[value]))
                todo += self.makers[value].uses
        return found

    def if_rehearsal_passes(self, condition: Operand) -> Operand:
        """The condition, and that the rehearsed checks pass. Those run only if it holds."""
        if not self.rehearsed:
            return condition
        builder, edge = self.math.builder, self.step.edge
        self.emit(self.needed)
        carries = [c for c in edge.carries if c.param in self.needed & self.varying]
        varying = (
            node for value, node in self.makers.items() if value in self.needed & self.varying
        )

        def step(counter: Size, passed: Operand, *values: Var) -> list[Operand]:
            cloning = Cloning([*self.cloning.values], [*self.cloning.values.values()])
            cloning.bind(self.counter, self.math.operand(counter))
            cloning.bind_all([carry.param for carry in carries], values)
            for node in dict.fromkeys(varying):
                _add_unchecked(builder, cloning, node)
            tests = [passed, *cloning.operands(self.rehearsed)]
            return [self.math.all(tests), *(cloning.operand(carry.yielded) for carry in carries)]

        def rehearse() -> Sequence[Operand]:
            initial = [ir.TRUE, *(carry.initial for carry in carries)]
            return add_loop(builder, TILES, self.count, initial, step)[:1]

        return ops.branch(builder, condition, rehearse, lambda: [FALSE])[0]


def is_length(size: Size, lengths: set[Atom], formulas: dict[Var, Size]) -> bool:
    """Whether a size is made of the lengths of arrays, and is valid even where checks fail."""
    while inner := size.leaves & formulas.keys():
        size = size.substitute({v: formulas[v] for v in inner if isinstance(v, Var)})
    facts = ir.Facts()
    for leaf in size.leaves:
        facts.assume_extent(Size.of(leaf))
    return size.leaves <= lengths and all(map(facts.nonnegative, ir.members(size)))
