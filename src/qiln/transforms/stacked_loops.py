"""A loop that gives, besides its carries, one array of what each iteration yields."""

from __future__ import annotations

from collections.abc import Sequence

from qiln import ops
from qiln.ir import (
    INT64,
    ZERO,
    Builder,
    CompileError,
    Const,
    Failure,
    Node,
    Operand,
    Size,
    Type,
    Var,
    identity_index,
    is_object,
)

_RAGGED = Failure(
    ValueError,
    "the results cannot be stacked: one has size {0} along an axis where another has size {1}",
)


def stack(builder: Builder, loop: Node) -> list[Operand]:
    """The counted loop's body yields its carries, and then the values to stack.

    Where their sizes are known only inside the body, the first iteration sets them.
    """
    body, (count,), kept = loop.body, loop.sizes, len(loop.results)
    counter, values, inside = ops.boundary(loop).counter, body.results[kept:], body.defines
    if any(map(is_object, values)):
        raise CompileError(
            "Python objects cannot be stacked. Give numbers or arrays", loop.location
        )
    carries = ops.Carries([Var(Type(v.dtype, (count, *v.shape))) for v in values], inside)
    initial = []
    for value in values:
        shape = (size if size.leaves.isdisjoint(inside) else ZERO for size in value.shape)
        initial.append(ops.empty(builder, value.dtype, (count, *shape)))
    initial, variables, results = (
        carries.pack(builder, initial),
        carries.variables(),
        carries.variables(),
    )
    with builder.inside() as block:
        block.nodes += body.nodes
        filled = []
        for array, value in zip(carries.unpack(variables), values, strict=True):
            index = (Size.of(counter), *identity_index(len(value.shape)))
            filled.append(
                ops.update(builder, _fitted(builder, counter, array, value), index, value)
            )
        yields = [*body.results[:kept], *carries.pack(builder, filled)]
    region = block.region([*body.params, *variables], yields)
    operands = [*loop.operands, *initial]
    builder.keep(
        loop.replace(operands=operands, results=[*loop.results, *results], regions=[region])
    )
    return carries.unpack(results)


def _fitted(builder: Builder, counter: Var, array: Operand, value: Operand) -> Operand:
    shape = (array.shape[0], *value.shape)
    if shape == array.shape:
        return array

    def checked() -> Sequence[Operand]:
        return [ops.checked_cast(builder, array, shape, _RAGGED)]

    is_first = ops.ufunc(builder, "equal", counter, Const(0, INT64))
    return ops.branch(builder, is_first, lambda: [ops.empty(builder, value.dtype, shape)], checked)[
        0
    ]
