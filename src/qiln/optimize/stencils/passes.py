"""Looks for stencils, and imports the code that rewrites them only if a program has any."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from qiln import ops
from qiln.ir import Location, Program, Region, Renaming
from qiln.optimize.stencils.candidates import may_be_time_loop, may_have_stages

Remarks = list[tuple[Location, str]]


def tile_in_time(program: Program) -> Program:
    """See `time_tiles.py`."""

    def rewrite(region: Region, remarks: Remarks) -> Region:
        renaming, nodes = Renaming(), []
        for old in region.nodes:
            if may_be_time_loop(node := renaming.node(old)):
                from qiln.optimize.stencils.time_tiles import REMARK, tiled

                if made := tiled(node, writes_arguments=bool(program.written)):
                    nodes += made[0]
                    renaming.bind_all(old.results, made[1])
                    remarks.append((node.location, REMARK))
                    continue
            nodes.append(node)
        return Region(region.params, nodes, renaming.operands(region.results))

    return _in_regions(program, rewrite, lambda region: any(map(may_be_time_loop, region.nodes)))


def stage_stencils(program: Program) -> Program:
    """See `staging.py`."""

    def rewrite(region: Region, remarks: Remarks) -> Region:
        from qiln.optimize.stencils.staging import staged

        return staged(region, remarks)

    return _in_regions(program, rewrite, may_have_stages)


def block_rows(program: Program) -> Program:
    """See `row_blocks.py`."""
    loops = [node for node in program.body.walk() if isinstance(node.op, ops.Loop)]
    cut = (
        n for n in loops if isinstance(n.op, ops.Loop) and (n.op.cold or n.op.blocks or n.op.tiles)
    )
    skipped = {inner for loop in cut for inner in loop.body.walk()}

    def has_rows(region: Region) -> bool:
        kernels = [n.op for n in region.nodes if isinstance(n.op, ops.Kernel) and n not in skipped]
        return len(kernels) > 1 and any(op.axes and 0 not in op.axes for op in kernels)

    def rewrite(region: Region, remarks: Remarks) -> Region:
        from qiln.optimize.stencils.row_blocks import in_row_blocks

        return in_row_blocks(region, remarks)

    return _in_regions(program, rewrite, has_rows)


def _in_regions(
    program: Program,
    rewrite: Callable[[Region, Remarks], Region],
    is_promising: Callable[[Region], bool],
) -> Program:
    """Rewrite the promising regions, the inner ones first. Each change leaves a remark."""
    remarks = Remarks()

    def visit(region: Region) -> Region:
        earlier, nodes = len(remarks), list(region.nodes)
        for k, node in enumerate(nodes):
            if isinstance(node.op, ops.ControlFlow):
                regions = tuple(map(visit, node.regions))
                nodes[k] = node if regions == node.regions else node.replace(regions=regions)
        if len(remarks) > earlier:
            region = Region(region.params, nodes, region.results)
        earlier = len(remarks)
        changed = rewrite(region, remarks) if is_promising(region) else region
        return changed if len(remarks) > earlier else region

    body = visit(program.body)
    return replace(program, body=body, remarks=(*program.remarks, *remarks)) if remarks else program
