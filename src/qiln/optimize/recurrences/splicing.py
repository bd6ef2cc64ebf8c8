"""Replaces some nodes of a program, and rebuilds only the regions around them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from qiln.ir import Node, Program, Region


def spliced(program: Program, changes: Mapping[Node, Sequence[Node]], remark: str) -> Program:
    """The nodes in the place of an old one must define its results. They are not searched."""

    def rebuilt(region: Region) -> Region:
        nodes: list[Node] = []
        for node in region.nodes:
            if node in changes:
                nodes += changes[node]
                continue
            regions = tuple(map(rebuilt, node.regions))
            nodes.append(node if regions == node.regions else node.replace(regions=regions))
        is_same = tuple(nodes) == region.nodes
        return region if is_same else Region(region.params, nodes, region.results)

    if not changes:
        return program
    remarks = (*program.remarks, *((node.location, remark) for node in changes))
    return replace(program, body=rebuilt(program.body), remarks=remarks)
