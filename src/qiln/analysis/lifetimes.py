"""Finds the small arrays of a bufferized program that die in the iteration that makes them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from qiln import ops
from qiln.analysis.aliasing import is_alias, targets
from qiln.ir import Node, Operand, Region, Var, product

_READERS = ops.View | ops.Reshape | ops.Update | ops.Kernel | ops.MatMul | ops.UfuncLoop | ops.Clone
"""The ops that are done with an operand's memory when they end, or give it on as a result."""


class _Escapes(Exception):
    pass


def byte_count(array: Var) -> int | None:
    """None unless it is known when compiling."""
    count = product(array.shape).constant
    return None if count is None else count * array.dtype.itemsize


def short_lived(
    region: Region, limit: int, repeats: bool = False
) -> Iterator[tuple[Var, list[Node]]]:
    """Each new array in a loop that has at most `limit` bytes and never has a second owner.

    It comes with the nodes that release it. A recursion is left out, since its depth is limited
    by the stack.
    """
    for k, node in enumerate(region.nodes):
        if isinstance(node.op, ops.Loop | ops.Branch):
            for inner in node.regions:
                yield from short_lived(inner, limit, repeats or isinstance(node.op, ops.Loop))
        elif repeats and isinstance(node.op, ops.Empty | ops.Kernel | ops.UfuncLoop):
            if isinstance(node.op, ops.UfuncLoop) and node.op.overwrites:
                continue
            updated = [result for _, result in targets(node)]
            for array in (var for var in node.results if var.shape and var not in updated):
                if 0 < (byte_count(array) or 0) <= limit:
                    life = _Life(array)
                    try:
                        if not life.follow(region.nodes[k + 1 :], region.results):
                            yield array, life.releases
                    except _Escapes:
                        continue


class _Life:
    """`names` are the values that lie in the array's memory."""

    def __init__(self, array: Var) -> None:
        self.names: set[Operand] = {array}
        self.releases: list[Node] = []

    def among(self, values: Sequence[Operand]) -> list[int]:
        return [k for k, value in enumerate(values) if value in self.names]

    def follow(self, nodes: Sequence[Node], yields: Sequence[Operand]) -> list[int]:
        """Gives the positions at which the array is yielded."""
        for node in nodes:
            if self.names.isdisjoint(node.uses):
                continue
            if isinstance(node.op, ops.Release):
                self.releases.append(node)
            elif isinstance(node.op, ops.Loop | ops.Branch):
                # It must leave in one place on every path, and in a loop that is where it came in.
                edge = ops.boundary(node)
                entering = self.among(edge.inputs)
                self.names.update(edge.params[k] for k in entering)
                leaving, *others = (self.follow(r.nodes, r.results) for r in node.regions)
                if any(each != leaving for each in ([entering] if edge.feeds_back else others)):
                    raise _Escapes
                self.names.update(node.results[k] for k in leaving)
            elif isinstance(node.op, _READERS):
                self.names.update(new for old, new in targets(node) if old in self.names)
                self.names.update(node.results if is_alias(node) else ())
            else:
                raise _Escapes
        return self.among(yields)
