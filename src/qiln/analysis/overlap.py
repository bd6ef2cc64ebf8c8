"""Whether an array can be updated in place while it is still being read.

A kernel visits its positions in any order, so `a[1:] = a[:-1]` needs a copy and `a[1] = a[0]`,
for rows of a matrix, does not.
"""

from __future__ import annotations

from qiln import ops
from qiln.analysis.aliasing import is_alias, targets
from qiln.analysis.ranges import Ranges
from qiln.ir import Atom, Node, Operand, Shape, Size, axis, shifted


def undisturbed(read: Shape, write: Shape, rank: int) -> bool:
    """Whether no position of a domain reads an element that another position writes."""
    if read == write:
        return True
    # The read gets axes of its own, since it may happen at any other position.
    ranges = Ranges(dict.fromkeys(map(axis, range(2 * rank))))
    for r, w in zip(shifted(read, rank), write, strict=True):
        for gap in (r - w, w - r):
            assumptions: list[Size] = []
            least = ranges.bound(gap, assumptions)
            if least is not None and not assumptions and (least.constant or 0) > 0:
                return True
    return False


def updates_in_place(node: Node, target: Operand) -> bool:
    """Whether a kernel or an update may overwrite `target` while it runs."""
    if node.operands.count(target) > 1:
        return False
    if not isinstance(node.op, ops.Kernel):
        return True
    return not any(is_disturbed(node, n) for n in node.body.nodes if target in n.operands)


def is_disturbed(kernel: Node, load: Node) -> bool:
    """Whether a kernel's load from one of its targets may see what another position has written."""
    assert isinstance(kernel.op, ops.Kernel)
    position = kernel.body.params
    write = next(o.index for o in kernel.op.each_output(kernel) if o.target is load.operands[0])
    as_axes: dict[Atom, Size] = {p: Size.of(axis(k)) for k, p in enumerate(position)}
    return not undisturbed(tuple(s.substitute(as_axes) for s in load.sizes), write, len(position))


def overwritten(node: Node) -> set[Operand]:
    """The outer arrays whose memory the node may take over and write."""
    found = {node.operands[k] for k, _ in targets(node)}
    if isinstance(node.op, ops.Loop | ops.Call):
        # These take over the arrays that are passed in.
        found.update(operand for operand in node.operands if operand.shape)
    elif isinstance(node.op, ops.Branch):
        for region in node.regions:
            # What an arm passes on may be written through the branch's result.
            found.update(result for result in region.results if result.shape)
            for inner in reversed(region.nodes):
                found |= overwritten(inner)
                if is_alias(inner) and inner.result in found:
                    found.add(inner.operands[0])
    return found
