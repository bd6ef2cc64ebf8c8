"""Guesses at a loop's invariants. Nothing here need be true: `values.py` proves or drops each one.

    j = i                               j <= i - counter    from the steps of `j`
    while j > 0 and a[j - 1] > a[j]:    j >= i - counter
        j -= 1                          j >= 1              from the condition

A wrong guess costs another walk over the loop, so a carry gets only those that its uses suggest.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from qiln import ops
from qiln.analysis import defined_in
from qiln.analysis.bounds.conditions import Conditions
from qiln.ir import INDEX, Atom, Node, Operand, Size, Var, size_of


class Uses:
    """Which integers a question may be asked about, and which axes each one indexes."""

    def __init__(self, questions: Iterable[Node], definitions: Mapping[Operand, Node]) -> None:
        self.relevant: set[Operand] = set()
        self.lengths: dict[Atom, dict[Size, None]] = defaultdict(dict)
        todo: list[Operand] = []
        for node in questions:
            todo += node.uses
            if isinstance(node.op, ops.CheckIndex):
                for leaf in written_out(node.operands[0], definitions).leaves:
                    self.lengths[leaf][node.sizes[0]] = None
        while todo:
            if (value := todo.pop()) in self.relevant or value.shape or value not in definitions:
                continue
            self.relevant.add(value)
            if isinstance((node := definitions[value]).op, ops.Loop | ops.Branch):
                edge = ops.boundary(node)
                todo += edge.steering if value in edge.indices else []
                todo += [source for source, receiver in edge.crossings() if receiver is value]
            elif isinstance(node.op, ops.Elementwise | ops.SizeOf | ops.Checked | ops.CheckIndex):
                todo += node.uses


def written_out(value: Operand, definitions: Mapping[Operand, Node]) -> Size:
    """The sum that defines an integer, as if nothing wrapped around."""
    node = definitions.get(value)
    if node and isinstance(node.op, ops.SizeOf):
        return node.sizes[0]
    if node and (name := node.op.name.removeprefix("checked_")) in ("add", "subtract"):
        a, b = map(size_of, node.operands)
        return a + b if name == "add" else a - b
    return size_of(value)


class Guesses:
    """`formula` gives the sizes that stand for values from before the loop."""

    def __init__(
        self, loop: Node, definitions: Mapping[Operand, Node], formula: Callable[[Size], Size]
    ) -> None:
        self.edge, self.inside = ops.boundary(loop), defined_in(loop.body)
        self.definitions, self.formula = definitions, formula
        self.carries = [carry for carry in self.edge.carries if carry.param.type == INDEX]

    def sources(self, value: Operand) -> Iterator[tuple[Operand, Size]]:
        """What a value is on each path through the branches before it, and the sum for that."""
        todo, seen = [(value, 0)], set[Operand]()
        while todo:
            value, offset = todo.pop()
            node = self.definitions.get(value) if value in self.inside else None
            size = written_out(value, self.definitions) if node else size_of(value)
            if node and isinstance(node.op, ops.Branch | ops.Select) and value not in seen:
                seen.add(value)
                position, cases = node.results.index(value), node.operands[1:]
                todo += [(x, offset) for x in cases or ops.boundary(node).yielded(position)]
            elif not node or not isinstance(node.op, ops.Branch | ops.Select):
                yield value, size + offset
                base = (size - size.offset).atom
                if isinstance(base, Var) and base is not value and self.is_chosen(base):
                    todo.append((base, offset + size.offset))

    def is_chosen(self, value: Atom | None) -> bool:
        node = self.definitions.get(value) if isinstance(value, Var) else None
        return value in self.inside and bool(node and isinstance(node.op, ops.Branch | ops.Select))

    def from_steps(self, carry: ops.Carry, uses: Uses) -> Iterator[Size]:
        """Bounds from how a carry moves, and from the axes that it indexes."""
        own, start = Size.of(carry.param), self.formula(size_of(carry.initial))
        sources = [
            (value, size)
            for value, size in self.sources(carry.yielded)
            if not self.is_chosen((size - size.offset).atom)
        ]
        makers = (self.definitions.get(value) for value, _ in sources if value in self.inside)
        if any(node and isinstance(node.op, ops.View) for node in makers):
            return  # Nothing is known of an array's elements.
        steps = [step for _, size in sources if (step := (size - own).constant) is not None]
        if steps and len(steps) == len(sources):
            counter = Size.of(self.edge.counter)
            yield from (own - start - counter * min(steps), start + counter * max(steps) - own)
            if min(steps) == max(steps):
                return
        else:
            jumps = [size for _, size in sources if (size - own).constant is None]
            if all(size.constant is None for size in jumps):
                yield from [own - start] if min(steps, default=0) >= 0 else []
                yield from [start - own] if max(steps, default=0) <= 0 else []
        yield own
        for length in uses.lengths[carry.param] | uses.lengths[carry.result]:
            if self.inside.isdisjoint(length.leaves) and len(steps) < len(sources):
                yield self.formula(length) - 1 - own

    def from_condition(self) -> Iterator[Size]:
        """What the test at the end of a `while` loop's body says of the next iteration."""
        images: dict[Atom, Size] = {}
        sources = [(c.param, *each) for c in self.carries for each in self.sources(c.yielded)]
        # A value that is yielded becomes its carry. So does `x + 1`, which makes `x` one less.
        for param, value, size in sorted(sources, key=lambda each: each[1] is each[0]):
            if isinstance(value, Var) and value in self.inside:
                images.setdefault(value, Size.of(param))
                if isinstance(base := (size - size.offset).atom, Var) and base in self.inside:
                    images.setdefault(base, Size.of(param) - size.offset)
        for carry in self.carries:
            if isinstance(carry.yielded, Var) and carry.yielded in self.inside:
                images[carry.yielded] = Size.of(carry.param)
        images.setdefault(self.edge.counter, Size.of(self.edge.counter) - 1)

        def next_time(value: Operand) -> Size:
            is_known = value in images or value not in self.inside
            size = size_of(value) if is_known else written_out(value, self.definitions)
            return size.substitute(images)

        allowed = {self.edge.counter, *(carry.param for carry in self.carries)}
        for case in Conditions(self.definitions, next_time).cases(self.edge.yields[0][0], True):
            for fact in case.facts:
                if (own := fact.leaves & self.inside) and own <= allowed:
                    yield self.formula(fact)
