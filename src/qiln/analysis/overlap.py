"""Whether reading an array can be disturbed by updating it in place."""

from __future__ import annotations

from qiln import ops
from qiln.analysis.aliasing import is_alias, targets
from qiln.ir import Atom, Axis, Node, Operand, Shape, Size, axis, compose


def _rising(size: Size) -> Size | None:
    """The size's least value as its axes count up from 0, if it never falls as they do."""
    axes = [leaf for leaf in size.leaves if isinstance(leaf, Axis)]
    least = size.substitute({a: Size.of(0) for a in axes})
    slopes = [size.coefficient(a).constant for a in axes]
    return least if all(slope is not None and slope > 0 for slope in slopes) else None


def undisturbed(read: Shape, write: Shape, rank: int) -> bool:
    """Whether no position of a domain reads an element that another position writes."""
    if read == write:
        return True
    elsewhere = [Size.of(axis(rank + k)) for k in range(rank)]
    for r, w in zip(compose(read, elsewhere), write, strict=True):
        for gap in (r - w, w - r):
            least = _rising(gap)
            if least is not None and least.constant is not None and least.constant > 0:
                return True
    return False


def updates_in_place(node: Node, target: Operand) -> bool:
    """Whether a kernel or an update may overwrite `target` while it runs."""
    if node.operands.count(target) > 1:
        return False
    if not isinstance(node.op, ops.Kernel):
        return True
    return not any(is_disturbed(node, n) for n in node.regions[0].nodes if target in n.operands)


def is_disturbed(kernel: Node, load: Node) -> bool:
    """Whether a kernel's load from one of its targets may see what another position has written."""
    assert isinstance(kernel.op, ops.Kernel)
    position = kernel.regions[0].params
    write = next(o.index for o in kernel.op.each_output(kernel) if o.target is load.operands[0])
    as_axes: dict[Atom, Size] = {p: Size.of(axis(k)) for k, p in enumerate(position)}
    return not undisturbed(tuple(s.substitute(as_axes) for s in load.sizes), write, len(position))


def overwritten(node: Node) -> set[Operand]:
    """The outer arrays whose memory the node may take over and write."""
    found = {node.operands[k] for k, _ in targets(node)}
    if isinstance(node.op, ops.Loop | ops.Call):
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
