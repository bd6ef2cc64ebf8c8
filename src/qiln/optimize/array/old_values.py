"""Copies what is still read of an argument's old value, before a write that an error may follow.

Bufferization would leave the old value where it is, and write to a copy that the caller never sees.
This is a part of `fuse`.

    %row: f64[3] = view %x[%i, $0]                %row: f64[3] = view %x[%i, $0]
                                           ->     %old: f64[3] = copy %row
    %y: f64[%n, 3] = update %x[%i, 0], %a         %y: f64[%n, 3] = update %x[%i, 0], %a
    %s: f64 = view %row[0]                        %s: f64 = view %old[0]
"""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace

from qiln import analysis, ops
from qiln.ir import Node, Operand, Program, Region, Renaming, Var


def copy_old_values(program: Program, exposed: Set[Var]) -> Program:
    if not exposed:
        return program
    return replace(program, body=_Copies(program, exposed).region(program.body))


class _Copies:
    def __init__(self, program: Program, exposed: Set[Var]) -> None:
        self.exposed = exposed
        aliases = list(filter(analysis.is_alias, program.body.walk()))
        self.owners, self.views = analysis.alias_owners(aliases), analysis.definitions(aliases)

    def owner(self, array: Operand) -> Operand:
        return self.owners.get(array, array)

    def written(self, node: Node) -> set[Operand]:
        """The owners of the arguments' values that the node writes."""
        if isinstance(node.op, ops.Branch):
            inside = (inner for arm in node.regions for inner in arm.nodes)
            return {array for inner in inside for array in self.written(inner)}
        pairs = analysis.targets(node)
        if isinstance(node.op, ops.Loop):
            pairs = [(carry.initial, carry.result) for carry in ops.boundary(node).carries]
        return {self.owner(array) for array, result in pairs if result in self.exposed}

    def region(self, region: Region) -> Region:
        writes = list(map(self.written, region.nodes))
        if not any(writes):
            return region
        renaming, nodes, everything = Renaming(), list[Node](), set[Operand]().union(*writes)
        for array in analysis.by_age(region.uses):
            if self.owner(array) in everything:
                self.view_again(array, renaming, nodes)
        last_use: dict[Operand, int] = {}
        for number, used in enumerate([*(node.uses for node in region.nodes), region.results]):
            last_use.update((array, number) for array in used if self.owner(array) in everything)
        intact = {array for array in (*region.uses, *region.params) if array in last_use}

        for number, (old, written) in enumerate(zip(region.nodes, writes, strict=True)):
            if written and isinstance(old.op, ops.Loop | ops.Branch):
                old = old.replace(regions=list(map(self.region, old.regions)))
            node, is_loop = renaming.node(old), isinstance(old.op, ops.Loop)
            stale = (array for array in intact if self.owner(array) in written)
            for array in analysis.by_age(stale):
                intact.remove(array)
                # The next iteration of a loop reads again what this one has read.
                if last_use[array] > number or (is_loop and array in old.body.uses):
                    copy, source = Var(array.type, array.name), renaming.operand(array)
                    nodes.append(Node(ops.Copy(), [source], [copy], location=old.location))
                    renaming.bind(array, copy)
                    if is_loop:
                        node = node.replace(regions=[renaming.region(old.body)])
            nodes.append(node)
            intact.update(filter(last_use.__contains__, old.results))
        return Region(region.params, nodes, renaming.operands(region.results))

    def view_again(self, array: Operand, renaming: Renaming, nodes: list[Node]) -> None:
        """Repeat an outer view in this region, where `fuse` can see whose memory it shows."""
        if (view := self.views.get(array)) and renaming.operand(array) is array:
            self.view_again(view.operands[0], renaming, nodes)
            nodes.append(renaming.node(view).replace(results=[Var(array.type)]))
            renaming.bind(view.result, nodes[-1].result)
