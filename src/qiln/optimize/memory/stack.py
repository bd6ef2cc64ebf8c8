"""Puts the small arrays that an iteration makes and frees on the stack. No result changes.

    (%i: i64, ...) {                              (%i: i64, ...) {
      %0: f64[3] = empty                            %0: f64[3] = empty
      %1: f64[3] = update %0[0], %x       ->        %1: f64[3] = update %0[0], %x
      ...                                           ...
      release %1                                    release<on_stack=True> %1

Every iteration then uses the same memory, and calls no allocator. The back end follows each array
to its releases again, so a mark in edited text cannot give a wrong result.
"""

from __future__ import annotations

from dataclasses import replace

from qiln import analysis, ops
from qiln.ir import Effect, Node, Program, Region

MAX_BYTES, MAX_TOTAL_BYTES = 1 << 10, 1 << 14
"""Of one array, and of all in a program."""


def allocate_on_stack(program: Program) -> Program:
    releases, total = dict[Node, None](), 0
    is_possible = Effect.MEMORY in program.body.effects
    for array, ends in analysis.short_lived(program.body, MAX_BYTES) if is_possible else ():
        if (total := total + (analysis.byte_count(array) or 0)) <= MAX_TOTAL_BYTES:
            releases.update(dict.fromkeys(end for end in ends if end.op == ops.Release()))
    if not releases:
        return program

    def marked(node: Node) -> Node:
        if node in releases:
            return node.replace(op=ops.Release(on_stack=True))
        if not node.regions or Effect.MEMORY not in node.effects:
            return node
        return node.replace(regions=list(map(within, node.regions)))

    def within(region: Region) -> Region:
        return Region(region.params, list(map(marked, region.nodes)), region.results)

    lines = dict.fromkeys(node.location for node in releases)
    remarks = (*program.remarks, *((line, "a small array lives on the stack") for line in lines))
    return replace(program, body=within(program.body), remarks=remarks)
