"""How values cross the edge of a node's regions. Passes ask here, and never count positions.

    %total: f64 = for [%n] %zero        extents: %n         inputs: %zero
      (%i: i64, %sum: f64) {            indices: %i         params: %sum
        ...
        yield %next                     yields: (%next,), which go back to the params
      }

The idea is that of MLIR's `RegionBranchOpInterface`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

from qiln.ir import Node, Op, Operand, Region, Shape, Var, variables_in


class Carry(NamedTuple):
    """The four names of one value that a loop passes from each iteration to the next."""

    initial: Operand
    param: Var
    yielded: Operand
    result: Var


class Boundary(NamedTuple):
    """The named parts of one node. A region's parameters are the `indices`, then the `params`."""

    results: Sequence[Var]
    yields: Sequence[Sequence[Operand]]
    """What each region yields."""
    inputs: Sequence[Operand] = ()
    params: Sequence[Var] = ()
    """The parameters that receive the `inputs`."""
    indices: Sequence[Var] = ()
    """The parameters that count up from 0: a loop's counter, or a kernel's position."""
    extents: Shape = ()
    """How far each index counts. A `while` loop may have no limit."""
    controls: Sequence[Operand] = ()
    """What the op itself reads, such as a branch's selector or a `while` loop's condition."""
    feeds_back: bool = False
    """Whether the yields become the next `params`, and the last `params` the results."""

    @property
    def counter(self) -> Var:
        (only,) = self.indices
        return only

    @property
    def receivers(self) -> Sequence[Var]:
        """The variables that take the yielded values."""
        return self.params if self.feeds_back else self.results

    @property
    def carries(self) -> list[Carry]:
        """Only a loop has any."""
        if not self.feeds_back:
            return []
        return list(map(Carry, self.inputs, self.params, self.yields[0], self.results))

    @property
    def steering(self) -> list[Operand]:
        """The values that decide which region runs, and how often."""
        return [*self.controls, *variables_in(self.extents)]

    def yielded(self, position: int) -> list[Operand]:
        """What each region yields for one result."""
        return [values[position] for values in self.yields]

    def crossings(self) -> Iterator[tuple[Operand, Var]]:
        """Each value that enters or leaves a region, with the variable that receives it."""
        yield from zip(self.inputs, self.params, strict=True)
        for values in self.yields:
            yield from zip(values, self.receivers, strict=True)
        if self.feeds_back:
            yield from zip(self.params, self.results, strict=True)


class RegionOp(Op):
    """An op whose results are what a region yields. Passes may look inside such regions.

    The regions of any other op, such as the rule in `custom`, are opaque.
    """

    nested: ClassVar[bool] = True

    def boundary(self, node: Node) -> Boundary:
        """By default, the regions take nothing and the op itself reads all operands."""
        yields = [region.results for region in node.regions]
        return Boundary(node.results, yields, controls=node.operands)

    def keep_results(self, node: Node, kept: Sequence[int]) -> Node:
        """The node with only the results at these positions, and without what fed the others."""
        regions = [Region(r.params, r.nodes, [r.results[k] for k in kept]) for r in node.regions]
        return node.replace(results=[node.results[k] for k in kept], regions=regions)


class ControlFlow(RegionOp):
    """A loop, a branch or a call. Values cross its boundary unchanged."""

    takes_objects = True


def boundary(node: Node) -> Boundary:
    """The named parts of a node whose op is a `RegionOp`."""
    assert isinstance(node.op, RegionOp)
    return node.op.boundary(node)
