"""Cheap tests that tell whether a pass of this folder may have anything to do."""

from __future__ import annotations

from qiln import ops
from qiln.ir import Node, Region, variables_in

_PLAIN = ops.Loop(), ops.Loop(independent=True)
_READABLE = ops.Elementwise, ops.SizeOf, ops.View, ops.Kernel, ops.Branch, ops.Empty


def is_plain(node: Node) -> bool:
    """Whether it is a counted loop without effects, that no other pass has marked."""
    return bool(node.regions) and node.op in _PLAIN and not node.effects


def is_nest(node: Node) -> bool:
    """Whether a loop has another inside that moves with it, which a loop over time has not.

    It must also be of the kind that `read_nest` may take.
    """
    if not is_plain(node):
        return False
    nodes, counter = node.body.nodes, node.body.params[0]
    is_deep = any(isinstance(inner.op, ops.Loop | ops.Kernel) for inner in nodes)
    moves = is_deep and any(counter in inner.uses for inner in nodes)
    return moves and all(map(_may_be_read, node.body.walk()))


def _may_be_read(node: Node) -> bool:
    """`read_nest` refuses a nest that holds any other node."""
    if isinstance(op := node.op, ops.Loop):
        return not op.conditional
    if isinstance(op, ops.Update):
        return not node.operands[1].shape
    return isinstance(op, _READABLE)


def has_accumulator(node: Node) -> bool:
    """Whether it is an innermost loop that writes one element in each of its iterations."""
    if not is_plain(node) or node.op != _PLAIN[0]:
        return False  # In a `prange` that breaks the user's promise, and must be reported.
    if any(isinstance(inner.op, ops.Loop | ops.Kernel) for inner in node.body.walk()):
        return False
    updates = (n for n in node.body.nodes if isinstance(n.op, ops.Update))
    return any(node.uses.issuperset(variables_in(update.sizes)) for update in updates)


def fast_loop(node: Node) -> Node | None:
    """The node if it is a plain loop, or the loop that `hoist-checks` has put beside a cold one."""
    if isinstance(node.op, ops.Branch) and len(node.regions) == 2:
        fast, other = node.regions
        is_cold = other.nodes and all(isinstance(n.op, ops.Loop) and n.op.cold for n in other.nodes)
        if is_cold and len(fast.nodes) == 1 and fast.results == fast.nodes[0].results:
            node = fast.nodes[0]
    return node if is_plain(node) and node.op == _PLAIN[0] else None


def has_neighbours(region: Region) -> bool:
    extents = [loop.sizes for node in region.nodes if node.regions and (loop := fast_loop(node))]
    return len(set(extents)) < len(extents)
