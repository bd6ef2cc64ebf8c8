"""Removes the nodes, carries, branch results and kernel outputs that nothing depends on.

A node stays if it has an effect other than a read. So does a loop with no limit, since it may
never end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from qiln import analysis, ops
from qiln.ir import Effect, Node, Operand, Program, Region, Size, Var
from qiln.optimize.core.simplify import keep_results

_OPEN = (ops.Loop, ops.Branch, ops.Recursion, ops.Kernel, ops.Scoped)
"""The ops whose regions are swept too. Any other stays or goes as a whole."""


def eliminate_dead_code(program: Program) -> Program:
    return _sweep(program, lambda node: False)


def drop_bookkeeping(program: Program, bookkeeping: Callable[[Node], bool]) -> Program:
    """Remove unused carries and branch results, but only those nodes that are `bookkeeping`."""
    return _sweep(program, lambda node: not bookkeeping(node))


def _sweep(program: Program, pinned: Callable[[Node], bool]) -> Program:
    marking = _Marking(pinned)
    marking.index(program.body, None)
    marking.need(program.body.results)
    marking.propagate()
    return replace(program, body=marking.sweep(program.body))


class _Marking:
    def __init__(self, pinned: Callable[[Node], bool]) -> None:
        self.pinned = pinned
        self.origins: dict[Var, tuple[Node, int]] = {}
        self.parents: dict[Node, Node | None] = {}
        self.live: set[Var] = set()
        self.live_nodes: set[Node] = set()
        self.pending: list[Var] = []

    def index(self, region: Region, parent: Node | None) -> None:
        for node in region.nodes:
            self.parents[node] = parent
            self.origins.update((result, (node, k)) for k, result in enumerate(node.results))
            endless = False
            if isinstance(node.op, ops.Loop):
                carries = node.regions[0].params[1:]
                self.origins.update((param, (node, k)) for k, param in enumerate(carries))
                endless = not node.sizes
            for inner in node.regions if isinstance(node.op, _OPEN) else ():
                self.index(inner, node)
            effects = node.op.effects if isinstance(node.op, _OPEN) else node.effects
            if (effects and effects != Effect.READS) or endless or self.pinned(node):
                self.keep(node)

    def need(self, operands: Iterable[Operand]) -> None:
        for operand in operands:
            if isinstance(operand, Var) and operand not in self.live:
                self.live.add(operand)
                self.pending.append(operand)

    def need_sizes(self, sizes: Iterable[Size]) -> None:
        for size in sizes:
            self.need(leaf for leaf in size.leaves if isinstance(leaf, Var))

    def keep(self, node: Node | None) -> None:
        while node is not None and node not in self.live_nodes:
            self.live_nodes.add(node)
            self.need_sizes(node.sizes)
            if isinstance(node.op, ops.Loop):
                self.need(node.results[: node.op.conditional])
            elif isinstance(node.op, ops.Branch | ops.Scoped):
                self.need(node.operands)
            elif isinstance(node.op, ops.Recursion):
                self.need([*node.operands, *node.results])
                self.need_sizes(size for param in node.regions[0].params for size in param.shape)
            elif not isinstance(node.op, ops.Kernel):
                self.need(node.uses)
            node = self.parents[node]

    def propagate(self) -> None:
        while self.pending:
            var = self.pending.pop()
            self.need_sizes(var.shape)
            if var not in self.origins:
                continue
            node, k = self.origins[var]
            self.keep(node)
            if isinstance(node.op, _OPEN):
                self.need(region.results[k] for region in node.regions)
            if isinstance(node.op, ops.Loop):
                self.need([node.operands[k], node.results[k], node.regions[0].params[k + 1]])
            elif isinstance(node.op, ops.Kernel):
                self.need(node.operands[j] for j, result in analysis.targets(node) if result is var)

    def sweep(self, region: Region) -> Region:
        nodes = []
        for node in filter(self.live_nodes.__contains__, region.nodes):
            if isinstance(node.op, _OPEN):
                node = node.replace(regions=[self.sweep(inner) for inner in node.regions])
                kept = [k for k, result in enumerate(node.results) if result in self.live]
                if len(kept) < len(node.results):
                    node = _keep_outputs(node, kept)
            nodes.append(node)
        return Region(region.params, nodes, region.results)


def _keep_outputs(node: Node, kept: list[int]) -> Node:
    if not isinstance(node.op, ops.Kernel):
        return keep_results(node, kept)
    (body,), outputs = node.regions, list(node.op.each_output(node))
    return ops.kernel_node(
        node.op.domain(node),
        body.params,
        body.nodes,
        [outputs[k] for k in kept],
        node.op.axes,
        node.location,
    )
