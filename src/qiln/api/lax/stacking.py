"""The traced loop behind `vmap` and `scan`, which stacks what each iteration gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from qiln import ops, transforms
from qiln.api import core
from qiln.api.core import as_arrays, fresh, operand_of, unified, values_in, with_values
from qiln.ir import FALSE, Failure, Node, Operand, Size, identity_index, tree
from qiln.numpy.base import require_equal
from qiln.trace.calls import call
from qiln.trace.control import flow
from qiln.trace.core import Array, Provenance, Unroll, current, wrap
from qiln.trace.numbers import require
from qiln.trace.python import Stacks
from qiln.trace.values import DEAD, Object, Place

_NOTHING = Failure(ValueError, "there is nothing to map over, and the function always raises")
_IN_TURN = (
    "the function writes outside itself or draws from an outer generator, so the elements run one "
    "after another"
)


def row_of(array: Array, counter: Size) -> Any:
    """`array[counter]`, with no check of the index."""
    row = array.window((counter, *identity_index(len(array.extents) - 1)), array.extents[1:])
    return row if row.extents else wrap(row.read())


def common_size(sizes: Sequence[Size], complaint: str) -> Size:
    """The first size, checked to equal the others. `complaint` is a template for two of them."""
    count, *others = sizes
    for other in others:
        require_equal([(count, other)], Failure(ValueError, complaint), [count, other])
    return count


class Stacking(flow.Loop):
    """A loop of `count` iterations. `variables` are what it may carry.

    With `batched`, a loop that turns out to carry nothing becomes array ops.
    """

    def __init__(
        self,
        count: Size,
        body: Callable[[Size], Any],
        variables: Mapping[str, Place],
        batched: bool,
    ) -> None:
        trace = current()
        super().__init__((trace.location, trace.stack.path), count, None, self.iteration, variables)
        self.count, self.step, self.batched = count, body, batched
        self.stays_rolled, self.may_peel = True, False
        self.result: Any = DEAD
        self.varies: list[bool] = []
        """Whether each value of the result may differ between iterations."""
        self.hoisted: dict[int, Operand] = {}
        """Those that are computed once, outside the loop, by their positions."""
        self.objects = Stacks()

    def _values(self, result: Any) -> list[Any]:
        """The result's numbers and arrays. Python objects in it are stacked by Python."""
        leaves = list(tree.leaves(result))
        self.objects.push([leaf for leaf in leaves if isinstance(leaf, Object)])
        return values_in([leaf for leaf in leaves if not isinstance(leaf, Object)], "the result")

    def iteration(self, counter: Size) -> None:
        self.result, self.outputs = DEAD, []
        self.result = as_arrays(unified(self.step(counter)))
        self.outputs = list(map(operand_of, self._values(self.result)))

    def emit(self, node: Node) -> None:
        """Called with the finished loop, in place of adding it to the trace."""
        builder, body = core.scratch_builder(), node.body
        counter = ops.boundary(node).counter
        if self.batched and not node.results:
            self.stacks = transforms.map_over(builder, self.count, body)
        else:
            for each in transforms.collectives(body.nodes, counter):
                transforms.refuse_collective(each, _IN_TURN)
            self.stacks = transforms.stack(builder, node)
        varying = transforms.varying_in(body.nodes, counter, body.params) if self.batched else set()
        self.varies = [output in varying for output in body.results[len(node.results) :]]
        inside = body.defines - {var for each in builder.block.nodes for var in each.results}
        outputs = enumerate(body.results[len(node.results) :])
        self.hoisted = {k: output for k, output in outputs if output not in inside}
        core.splice(builder.block.nodes)

    def stacked(self) -> Any:
        """The body's result, with a first axis on each of its numbers and arrays."""
        trace = self.trace
        try:
            if self.key not in trace.plan.unrolled:
                self.run()
                if self.result is DEAD:
                    require(FALSE, _NOTHING)
                return self.objects.fill(with_values(self.result, map(fresh, self.stacks)))
        except Unroll as signal:
            if signal.key != self.key:
                raise
        # The body needs a value that depends on the counter, so it is traced for each iteration.
        error = trace.plan.unrolled[self.key]
        count = int(trace[Provenance].concrete(ops.size(trace, self.count), error))
        if count <= 0:  # With no iteration, nothing shows the types of the results.
            raise error
        if count > trace.options.limits.unroll:
            raise trace.stack.too_many_iterations(error, trace.location)
        rows = []
        for k in range(count):
            result = as_arrays(unified(self.step(Size.of(k))))
            rows.append([fresh(operand_of(value)) for value in self._values(result)])
        self.varies, self.hoisted = [True] * len(rows[0]), {}
        stacks = (call(np.stack, [each], {}) for each in zip(*rows, strict=True))
        return self.objects.fill(with_values(result, stacks))
