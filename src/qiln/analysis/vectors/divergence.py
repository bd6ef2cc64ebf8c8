"""Which values of a loop's body differ between iterations that run side by side in vector lanes.

Such a value is *varying*. Any other is *uniform*: it is the same in all the lanes that reach it,
and stays a scalar. An inner loop *diverges* if the lanes may leave it at different times. Its
counter is still uniform, since the lanes that are left have all made the same number of iterations.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from qiln import ops
from qiln.analysis import affine_in
from qiln.ir import Atom, Node, Operand, Size, Var


class Divergence:
    def __init__(self, nodes: Sequence[Node], counter: Var, sources: Iterable[Var]) -> None:
        """The counter is varying, and so are the `sources`, or their elements."""
        self.counter = counter
        self.varying: set[Operand | Atom] = {counter, *sources}
        self.visit(nodes)

    def varies(self, values: Iterable[Operand | Atom]) -> bool:
        return not self.varying.isdisjoint(values)

    def diverges(self, node: Node) -> bool:
        """Whether the lanes may take different paths through a loop or a branch."""
        return self.varies(ops.boundary(node).steering)

    def step(self, size: Size) -> Size | None:
        """By how much a size grows from each lane to the next, if that is uniform."""
        line = affine_in(size, self.counter)
        return None if line is None or self.varies(size.leaves - {self.counter}) else line.step

    def visit(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if isinstance(node.op, ops.Loop):
                self.loop(node)
            elif isinstance(node.op, ops.Branch):
                self.branch(node)
            elif self.varies(node.uses):
                self.varying.update(node.results)

    def loop(self, node: Node) -> None:
        carries = ops.boundary(node).carries
        self.varying.update(c.param for c in carries if c.initial in self.varying)
        self.visit(node.body.nodes)
        while late := {c.param for c in carries if c.yielded in self.varying} - self.varying:
            self.varying |= late
            self.visit(node.body.nodes)
        diverges = self.diverges(node)
        self.varying.update(c.result for c in carries if diverges or c.param in self.varying)

    def branch(self, node: Node) -> None:
        for arm in node.regions:
            self.visit(arm.nodes)
        edge, diverges = ops.boundary(node), self.diverges(node)
        for k, result in enumerate(node.results):
            cases = set(edge.yielded(k))
            if self.varies(cases) or (diverges and len(cases) > 1):
                self.varying.add(result)
