"""The skeleton of a pass that rebuilds a program node by node.

A pass that looks at one node at a time is a function for `apply_rule`. One that looks at where the
operands come from, or at the nodes around, is a subclass of `Rewriter`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from qiln import ops
from qiln.ir import Builder, Const, Location, Node, Operand, Program, Region, Renaming, Var

Rule = Callable[[Builder, Node], Sequence[Operand] | None]
"""Emits what replaces a node and gives its results, or gives None to keep the node."""


class Rewriter:
    """Copies a program, letting `rewrite` replace nodes. By default that applies the `rule`.

    Equal nodes in scope become one, and a branch on a literal becomes the arm that it takes.
    """

    def __init__(self, rule: Rule = lambda builder, node: None) -> None:
        self.rule = rule
        self.builder = Builder()
        self.renaming = Renaming()
        self.definitions: dict[Operand, Node] = {}
        """The nodes that `keep` has added, by their results."""
        self.originals: list[Node] = []
        """The nodes that are being visited, as they were before. The one at hand is the last."""
        self.remarks: list[tuple[Location, str]] = []
        """What the pass has done to which line, in words that `explain()` shows."""

    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        """Values to use in place of the results, or None to keep the node.

        Its operands and its regions have been rewritten already.
        """
        return self.rule(self.builder, node)

    def program(self, program: Program) -> Program:
        body = self.region(program.body)
        return replace(program, body=body, remarks=(*program.remarks, *self.remarks))

    def region(self, region: Region) -> Region:
        with self.builder.inside() as block:
            params = self.renaming.define(region.params)
            return block.region(params, self.inline(region))

    def inline(self, region: Region) -> Sequence[Operand]:
        """Rewrite the region's nodes into the current block."""
        for node in region.nodes:
            self.visit(node)
        return self.renaming.operands(region.results)

    def visit(self, node: Node) -> None:
        renaming = self.renaming
        if isinstance(node.op, ops.Branch):
            selector = renaming.operand(node.operands[0])
            if isinstance(selector, Const):
                taken = node.regions[node.op.taken(node, selector.value)]
                renaming.bind_all(node.results, self.inline(taken))
                return
        self.originals.append(node)
        if node.regions:
            new = Node(
                node.op,
                renaming.operands(node.operands),
                renaming.define(node.results),
                renaming.shape(node.sizes),
                [self.region(region) for region in node.regions],
                node.location,
            )
        else:
            new = renaming.node(node)
        self.builder.location = node.location
        results = self.rewrite(new)
        self.originals.pop()
        renaming.bind_all(node.results, self.keep(new) if results is None else results)

    def keep(self, node: Node) -> Sequence[Var]:
        self.definitions.update(dict.fromkeys(node.results, node))
        return self.builder.add(node)


def apply_rule(program: Program, rule: Rule) -> Program:
    return Rewriter(rule).program(program)
