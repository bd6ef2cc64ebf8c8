"""Removes the nodes, carries, branch results and kernel outputs that nothing depends on.

    %s: f64, %p: f64 = for [%n] %x, %x            %s: f64 = for [%n] %x
      (%i: i64, %s.1: f64, %p.1: f64) {             (%i: i64, %s.1: f64) {
        %0: f64 = add %s.1, %x              ->        %0: f64 = add %s.1, %x
        %1: f64 = multiply %p.1, %x                   yield %0
        yield %0, %1                                }
      }                                           yield %s
    yield %s

It marks what is live, starting from the results, so a carry that only feeds itself goes too. A node
stays if it has an effect other than a read. So does a loop with no limit, since it may never end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from qiln import analysis, ops
from qiln.ir import Effect, Node, Operand, Program, Region, Var, variables_in

_HARMLESS = Effect.NONE, Effect.READS


def eliminate_dead_code(
    program: Program, may_drop: Callable[[Node], bool] = lambda node: True
) -> Program:
    """Unused carries and branch results always go, but an unused node only if it `may_drop`."""
    marking = _Marking(may_drop)
    marking.index(program.body, None)
    marking.need(program.body.results)
    marking.propagate()
    return replace(program, body=marking.sweep(program.body))


class _Marking:
    def __init__(self, may_drop: Callable[[Node], bool]) -> None:
        self.may_drop = may_drop
        self.origins: dict[Var, tuple[Node, int]] = {}
        """For each result and each carry, its node and its position there."""
        self.boundaries: dict[Node, ops.Boundary] = {}
        self.parents: dict[Node, Node | None] = {}
        self.live: set[Var] = set()
        self.live_nodes: set[Node] = set()
        self.pending: list[Var] = []

    def index(self, region: Region, parent: Node | None) -> None:
        """Note where each value comes from, and keep the nodes that must stay in any case."""
        for node in region.nodes:
            self.parents[node] = parent
            for k, result in enumerate(node.results):
                self.origins[result] = node, k
            effects, endless = node.effects, False
            if isinstance(node.op, ops.RegionOp):
                edge = self.boundaries[node] = node.op.boundary(node)
                self.origins.update((var, (node, k)) for k, var in enumerate(edge.receivers))
                # A nested node with an effect keeps its parents itself.
                effects, endless = node.op.effects, edge.feeds_back and not edge.extents
                for inner in node.regions:
                    self.index(inner, node)
            if effects not in _HARMLESS or endless or not self.may_drop(node):
                self.keep(node)

    def need(self, operands: Iterable[Operand]) -> None:
        for operand in operands:
            if isinstance(operand, Var) and operand not in self.live:
                self.live.add(operand)
                self.pending.append(operand)

    def keep(self, node: Node | None) -> None:
        """Mark a node, those around it, and what they need whichever of their results are used."""
        while node is not None and node not in self.live_nodes:
            self.live_nodes.add(node)
            if (edge := self.boundaries.get(node)) is None:
                self.need(node.uses)
            else:
                self.need([*edge.controls, *variables_in(node.sizes)])
                if isinstance(node.op, ops.Call):
                    # All calls of a function share its signature, so that stays whole.
                    self.need([*edge.inputs, *edge.params, *edge.results])
            node = self.parents[node]

    def propagate(self) -> None:
        while self.pending:
            var = self.pending.pop()
            if var.shape:
                self.need(variables_in(var.shape))
            if var not in self.origins:
                continue
            node, k = self.origins[var]
            self.keep(node)
            if (edge := self.boundaries.get(node)) is None:
                continue
            # Of a node with regions, only what feeds this one result is needed.
            self.need(edge.yielded(k))
            if edge.feeds_back:
                self.need([edge.inputs[k], edge.params[k], edge.results[k]])
            # A kernel's output also needs the array that it updates.
            self.need(target for target, result in analysis.targets(node) if result is var)

    def sweep(self, region: Region) -> Region:
        nodes = []
        for node in filter(self.live_nodes.__contains__, region.nodes):
            if node.regions and isinstance(op := node.op, ops.RegionOp):
                node = node.replace(regions=[self.sweep(inner) for inner in node.regions])
                kept = analysis.positions_in(node.results, self.live)
                if len(kept) < len(node.results):
                    node = op.keep_results(node, kept)
            nodes.append(node)
        # A region that stays keeps what it has cached.
        is_same = tuple(nodes) == region.nodes
        return region if is_same else Region(region.params, nodes, region.results)
