"""Whether windows of one array overlap, and so whether it can be updated in place.

A kernel visits its positions in any order. So `a[1:] = a[:-1]` needs a copy, while `a[1] = a[0]`
for rows of a matrix does not. Each answer errs on the side of an overlap.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise

from qiln import ops
from qiln.analysis.aliasing import is_alias, targets
from qiln.analysis.ranges import Ranges
from qiln.ir import Atom, Axis, Node, Operand, Shape, Size, axis, shifted


def as_window(index: Shape, counters: Iterable[Atom]) -> Shape:
    """The index with `$k` in place of counter `k`. It opens all that they reach, as one window."""
    axes = {counter: Size.of(axis(k)) for k, counter in enumerate(counters)}
    return tuple(size.substitute(axes) for size in index)


def may_conflict(read: Shape, write: Shape, rank: int) -> bool:
    """Whether one position of a domain may read an element that another position writes."""
    if read == write:
        return False
    # The read gets axes of its own, since it may happen at any other position.
    ranges = Ranges(dict.fromkeys(map(axis, range(2 * rank))))
    for r, w in zip(shifted(read, rank), write, strict=True):
        for gap in (r - w, w - r):
            assumptions: list[Size] = []
            least = ranges.bound(gap, assumptions)
            if least is not None and not assumptions and (least.constant or 0) > 0:
                return False
    return True


def are_disjoint(first: Shape, second: Shape) -> bool:
    """Whether the windows at two indices lie in different, fixed rows of some axis."""
    return any(
        (a - b).constant and not any(isinstance(leaf, Axis) for leaf in a.leaves)
        for a, b in zip(first, second, strict=True)
    )


def is_injective(index: Shape, window: Shape) -> bool:
    """Whether no two positions of an affine window are the same element."""
    unproved = {axis(k): size for k, size in enumerate(window) if size != 1}
    for size in index:
        axes = [a for a in unproved if a in size.leaves]
        # As with the digits of a number, each step must be longer than all the later ones together.
        gaps = [
            size.coefficient(outer) - size.coefficient(inner) * unproved[inner].unclamped()
            for outer, inner in pairwise(axes)
        ]
        last_step = size.coefficient(axes[-1]).constant if axes else None
        is_nested = all(gap.constant is not None and gap.constant >= 0 for gap in gaps)
        if last_step and (len(axes) == 1 or last_step > 0) and is_nested:
            unproved = {a: length for a, length in unproved.items() if a not in axes}
    return not unproved


def updates_in_place(node: Node, target: Operand) -> bool:
    """Whether a kernel or an update may overwrite `target` while it runs."""
    if node.operands.count(target) > 1:
        return False
    if not isinstance(node.op, ops.Kernel):
        return True
    return not any(load_conflicts(node, n) for n in node.body.nodes if target in n.operands)


def load_conflicts(kernel: Node, load: Node) -> bool:
    """Whether a kernel's load from one of its targets may see what another position has written."""
    assert isinstance(kernel.op, ops.Kernel)
    position = ops.boundary(kernel).indices
    write = next(o.index for o in kernel.op.each_output(kernel) if o.target is load.operands[0])
    return may_conflict(as_window(load.sizes, position), write, len(position))


def overwritten(node: Node) -> set[Operand]:
    """The outer arrays whose memory the node may take over and write."""
    found = {target for target, _ in targets(node)}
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
