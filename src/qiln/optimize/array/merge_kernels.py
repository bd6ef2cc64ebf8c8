"""Joins kernels over one domain into a kernel with several outputs. It is a part of `fuse`.

Two kernels that each reduce `%x` become

    %s: f64, %p: f64 = kernel<outputs=('add', 'multiply'), axes=(0,)> [%n]
      (%i: i64) {
        %0: f64 = view %x[%i]
        yield %0, %0
      }

The earlier kernel moves down to the later one. Where the later one loaded an element that the
earlier had just stored, it takes the value directly, and the store often becomes dead.
"""

from __future__ import annotations

from collections.abc import Iterable, Set
from dataclasses import replace

from qiln import analysis, ops
from qiln.analysis import overwritten, updates_in_place
from qiln.ir import Builder, Node, Operand, Renaming, Shape, Size, Var, compose, variables_in
from qiln.optimize.core import may_write_shared

_LOOK_BACK = 24
_MAX_NODES = 160
_MAX_OUTPUTS = 6


def merge_kernels(nodes: list[Node], loaded: Set[Operand], exposed: Set[Var]) -> list[Node]:
    """`loaded` are the arrays in memory that Python shares. No `exposed` one may pass a check."""
    done: list[Node] = []
    owners = analysis.alias_owners(nodes)

    def owning(arrays: Iterable[Operand]) -> set[Operand]:
        return {owners.get(array, array) for array in arrays}

    for node in nodes:
        if isinstance(node.op, ops.Kernel):
            used: set[Operand] = set()
            written: set[Operand] = set()
            due: Set[Var] = frozenset()
            for k in reversed(range(max(len(done) - _LOOK_BACK, 0), len(done))):
                earlier = done[k]
                # It can pass the nodes in between unless they need it, or write what it reads.
                is_stuck = not used.isdisjoint(earlier.results) or written & owning(earlier.uses)
                if (
                    not is_stuck
                    and due.isdisjoint(earlier.results)
                    and (both := _merged(earlier, node))
                ):
                    node = both
                    del done[k]
                else:
                    used |= earlier.uses
                    written |= owning(overwritten(earlier))
                    if exposed and analysis.may_raise(earlier):
                        due = exposed
                    if loaded and may_write_shared(earlier):
                        written |= loaded
        done.append(node)
    return done


def _merged(first: Node, second: Node) -> Node | None:
    """One kernel that does the work of both, if there is one and it is worth having."""
    if not isinstance(first.op, ops.Kernel) or not isinstance(second.op, ops.Kernel):
        return None
    early, late = first.body, second.body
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

    indices = ops.boundary(first).indices
    position, outputs = tuple(map(Size.of, indices)), list(first.op.each_output(first))
    stored: dict[tuple[Operand, Shape], Operand] = {
        (o.result, position if o.kind == ops.NEW else compose(o.index, position)): o.value
        for o in outputs
        if o.kind in (ops.NEW, ops.INTO)
    }
    builder, renaming = Builder(), Renaming()
    renaming.bind_all(ops.boundary(second).indices, indices)
    for old in (*early.nodes, *late.nodes):
        node = renaming.node(old)
        value = isinstance(node.op, ops.View) and stored.get((node.operands[0], node.sizes))
        renaming.bind_all(old.results, [value] if value else builder.add(node))
    outputs += second.op.each_output(second)
    outputs = [replace(output, value=renaming.operand(output.value)) for output in outputs]
    axes = first.op.axes or second.op.axes
    both = ops.kernel_node(domain, indices, builder.block.nodes, outputs, axes, second.location)

    # Any other use of the first kernel's results needs that kernel to have finished.
    still_used = {*both.operands, *both.body.uses, *variables_in(both.sizes)}
    if not still_used.isdisjoint(first.results):
        return None
    return both if all(updates_in_place(both, target) for target in both.operands) else None
