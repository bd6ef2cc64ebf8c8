"""A first look for stencils, which is cheap enough for every program."""

from __future__ import annotations

from collections.abc import Iterable

from qiln import ir, ops
from qiln.ir import Node, Operand, Region, Size

_FEW = 4
_PLAIN = ops.Loop()


def _shifted_arrays(nodes: Iterable[Node], rank: int | None) -> set[Operand]:
    """The arrays that are read at a constant distance, along one of their first `rank` axes."""
    offsets: dict[tuple[Operand, int, object], int] = {}
    found = set()
    for node in nodes:
        if isinstance(node.op, ops.View) and not node.result.shape:
            for axis, index in enumerate(node.sizes[:rank]):
                # Stretch factors may differ between two reads, so only the counter is compared.
                key = node.operands[0], axis, _youngest(index)
                if index.leaves and offsets.setdefault(key, index.offset) != index.offset:
                    found.add(node.operands[0])
    return found


def _youngest(index: Size) -> object:
    return max(index.leaves, key=lambda leaf: leaf.key, default=None)


def may_be_time_loop(node: Node) -> bool:
    """Whether each iteration sweeps over rows, and reads their neighbours or takes a column."""
    if node.op != _PLAIN or any(getattr(n.op, "axes", ()) for n in node.body.nodes):
        return False
    sweeps = [n for n in node.body.nodes if n.regions and any(r.shape for r in n.results)]
    inside = (inner for sweep in sweeps for region in sweep.regions for inner in region.walk())
    counter = node.body.params[0]
    loads = (n for n in inside if isinstance(n.op, ops.View) and counter not in n.sizes[0].leaves)
    return bool(_shifted_arrays(loads, 1)) or goes_along_columns(node)


def goes_along_columns(loop: Node) -> bool:
    """Whether each iteration writes the next element of every row, as `a[:, :, k] = ...` does."""
    counter, kernels = loop.body.params[0], (n for n in loop.body.nodes if n.operands)
    indices = (
        output.index
        for node in kernels
        if isinstance(node.op, ops.Kernel)
        for output in node.op.each_output(node)
        if output.index and ir.axis(0) in output.index[0].leaves
    )
    is_long = (loop.sizes[0].constant or _FEW) >= _FEW
    return is_long and any(counter in i[-1].leaves and counter not in i[0].leaves for i in indices)


def may_have_stages(region: Region) -> bool:
    kernels = [node for node in region.nodes if isinstance(node.op, ops.Kernel)]
    new = {r for node in kernels if not node.operands for r in node.results if r.shape}
    readers = (node for node in kernels if not new.isdisjoint(node.uses))
    return not new.isdisjoint(_shifted_arrays((n for k in readers for n in k.body.nodes), None))
