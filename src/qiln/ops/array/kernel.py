"""The fused kernel: one pass over an index space, with any number of outputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from qiln.ir import INDEX, Evaluator, Location, Node, Operand, Region, Shape, Var, frozen, require
from qiln.ops.array.indexing import evaluate_index, verify_index
from qiln.ops.array.reductions import POSITIONS, REDUCERS, reduce_values, without
from qiln.ops.core import Boundary, RegionOp

NEW, INTO = "new", "into"


@frozen
class Output:
    """One output of a kernel node. Only the kind `INTO` has a target and an index."""

    kind: str
    value: Operand
    result: Var
    target: Operand | None = None
    index: Shape = ()


@frozen
class Kernel(RegionOp):
    """Runs its scalar region at every position of a domain, in any order.

    The region's parameters are the position, and it yields one scalar for each output. An output is
    a `NEW` array of the domain's shape, an update `INTO` the next operand, or a reduction along
    `axes`, which may be one of
    the `POSITIONS`. The node's sizes are the domain, followed by the index of each update.
    """

    name = "kernel"
    outputs: tuple[str, ...]
    axes: tuple[int, ...] = ()

    def attributes(self) -> dict[str, Any]:
        return {"outputs": self.outputs} | ({"axes": self.axes} if self.axes else {})

    @staticmethod
    def domain(node: Node) -> Shape:
        return node.sizes[: len(node.body.params)]

    def boundary(self, node: Node) -> Boundary:
        """Each yield is one element of a result. `each_output` tells where that goes."""
        body = node.body
        return Boundary(
            node.results, [body.results], indices=body.params, extents=self.domain(node)
        )

    def keep_results(self, node: Node, kept: Sequence[int]) -> Node:
        body = node.body
        outputs = [output for k, output in enumerate(self.each_output(node)) if k in kept]
        return kernel_node(
            self.domain(node), body.params, body.nodes, outputs, self.axes, node.location
        )

    def each_output(self, node: Node) -> Iterator[Output]:
        body = node.body
        targets, start = iter(node.operands), len(body.params)
        for kind, value, result in zip(self.outputs, body.results, node.results, strict=True):
            if kind == INTO:
                stop = start + len(result.shape)
                yield Output(kind, value, result, next(targets), node.sizes[start:stop])
                start = stop
            else:
                yield Output(kind, value, result)

    def verify(self, node: Node) -> None:
        body, domain = node.body, self.domain(node)
        require(domain and all(p.type == INDEX for p in body.params), "parameters are positions")
        require(len(node.operands) == self.outputs.count(INTO), "one operand per update")
        require(not body.effects, "the region has no effects")
        require(not any(n.regions or n.result.shape for n in body.nodes), "the region is scalar")
        for output in self.each_output(node):
            kind, value, result, target = output.kind, output.value, output.result, output.target
            dtype = INDEX.dtype if kind in POSITIONS else value.dtype
            require(
                not value.shape and dtype == result.dtype,
                "it yields scalars of the results' dtypes",
            )
            if target is not None:
                require(result.type == target.type, "an update keeps the type")
                verify_index(output.index, len(domain))
            elif kind == NEW:
                require(result.shape == domain, "a new array has the domain's shape")
            else:
                is_position = kind in POSITIONS and len(self.axes) == 1 and value.dtype.kind != "c"
                require(
                    (kind in REDUCERS and self.axes) or is_position,
                    "a reduction needs a reducer and axes",
                )
                require(result.shape == without(domain, self.axes), "a reduction drops its axes")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        body, domain = node.body, self.domain(node)
        shape = cx.shape(domain)
        # First collect each yielded scalar over the whole domain, then make the outputs of those.
        arrays = [np.empty(shape, value.dtype) for value in body.results]
        for position in np.ndindex(shape):
            elements = cx.run(body, [np.int64(i) for i in position])
            for array, element in zip(arrays, elements, strict=True):
                array[position] = element
        targets, results = iter(values), []
        for output, array in zip(self.each_output(node), arrays, strict=True):
            if output.kind == INTO:
                results.append(np.array(next(targets)))
                results[-1][evaluate_index(cx, output.index, domain)] = array
            else:
                new = output.kind == NEW
                results.append(array if new else reduce_values(output.kind, array, self.axes))
        return results


def kernel_node(
    domain: Shape,
    position: Sequence[Var],
    nodes: Sequence[Node],
    outputs: Sequence[Output],
    axes: tuple[int, ...],
    location: Location,
) -> Node:
    """The inverse of `Kernel.each_output`: a node with these outputs."""
    kinds = tuple(output.kind for output in outputs)
    return Node(
        Kernel(kinds, axes if set(kinds) - {NEW, INTO} else ()),
        [output.target for output in outputs if output.target is not None],
        [output.result for output in outputs],
        [*domain, *(size for output in outputs for size in output.index)],
        [Region(position, nodes, [output.value for output in outputs])],
        location,
    )
