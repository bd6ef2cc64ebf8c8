"""Joins kernels over one domain into a kernel with several outputs.

The earlier kernel moves down to the later one. Where the later one loaded an element that the
earlier had just stored, it takes the value directly, and the store often becomes dead.
"""

from __future__ import annotations

from collections.abc import Iterable, Set
from dataclasses import replace

from qiln import analysis, ops
from qiln.analysis import overwritten, updates_in_place
from qiln.ir import Builder, Node, Operand, Renaming, Size, compose
from qiln.optimize.core import may_write_shared

_LOOK_BACK = 24
_MAX_NODES = 160
_MAX_OUTPUTS = 6


def merge_kernels(nodes: list[Node], loaded: Set[Operand]) -> list[Node]:
    """`loaded` are the arrays in memory that Python shares."""
    done: list[Node] = []
    owners: dict[Operand, Operand] = {}

    def owning(arrays: Iterable[Operand]) -> set[Operand]:
        return {owners.get(array, array) for array in arrays}

    for node in nodes:
        if analysis.is_alias(node):
            owners[node.result] = owners.get(node.operands[0], node.operands[0])
        if isinstance(node.op, ops.Kernel):
            used: set[Operand] = set()
            written: set[Operand] = set()
            for k in reversed(range(max(len(done) - _LOOK_BACK, 0), len(done))):
                earlier = done[k]
                movable = used.isdisjoint(earlier.results) and written.isdisjoint(
                    owning(earlier.uses)
                )
                if movable and (both := _merged(earlier, node)):
                    node = both
                    del done[k]
                else:
                    used |= earlier.uses
                    written |= owning(overwritten(earlier))
                    if loaded and may_write_shared(earlier):
                        written |= loaded
        done.append(node)
    return done


def _merged(first: Node, second: Node) -> Node | None:
    if not isinstance(first.op, ops.Kernel) or not isinstance(second.op, ops.Kernel):
        return None
    (early,), (late,) = first.regions, second.regions
    domain = first.op.domain(first)
    if (
        domain != second.op.domain(second)
        or (first.op.axes and second.op.axes and first.op.axes != second.op.axes)
        or len(early.nodes) + len(late.nodes) > _MAX_NODES
        or len(first.results) + len(second.results) > _MAX_OUTPUTS
        # Kernels that share no data gain nothing, and only strain the registers and the prefetcher.
        or not any(var.shape and (var in first.uses or var in first.results) for var in second.uses)
    ):
        return None

    position = tuple(map(Size.of, early.params))
    outputs = list(first.op.each_output(first))
    stores = {
        ((o.result,), position if o.kind == ops.NEW else compose(o.index, position)): o.value
        for o in outputs
        if o.kind in (ops.NEW, ops.INTO)
    }
    builder, renaming = Builder(), Renaming()
    renaming.bind_all(late.params, early.params)
    for old in (*early.nodes, *late.nodes):
        node = renaming.node(old)
        stored = stores.get((node.operands, node.sizes))  # type: ignore[arg-type]
        renaming.bind_all(old.results, builder.add(node) if stored is None else [stored])
    outputs += second.op.each_output(second)
    outputs = [replace(output, value=renaming.operand(output.value)) for output in outputs]
    axes = first.op.axes or second.op.axes
    both = ops.kernel_node(
        domain, early.params, builder.block.nodes, outputs, axes, second.location
    )

    still_used = {*both.operands, *both.body.uses}
    still_used.update(*(size.leaves for size in both.sizes))  # type: ignore[arg-type]
    if not still_used.isdisjoint(first.results):
        return None
    return both if all(updates_in_place(both, target) for target in both.operands) else None
