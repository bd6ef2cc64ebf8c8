"""`jacfwd`, `jacrev` and `hessian`: a derivative in each direction, computed as one batch.

The function is traced once, and its effects happen once. Each block of the result has the axes of
an output, followed by those of an input.

>>> print(qiln.jacfwd(lambda x: x * x)(np.array([1.0, 2.0])))
[[2. 0.]
 [0. 4.]]
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from qiln import ir, ops, transforms
from qiln.api.autodiff.derivatives import Argnums, DiffOptions, without_aux
from qiln.api.autodiff.finite_differences import by_method
from qiln.api.autodiff.linear import LinearMap, refuse_custom_vjp
from qiln.api.autodiff.recorded_call import Recording
from qiln.api.core import (
    Function,
    fresh,
    operand_of,
    scratch_builder,
    splice,
    values_in,
    with_values,
)
from qiln.api.jit import pickled_as
from qiln.ir import Builder, Cloning, Const, Operand, Region, Var, identity_index, is_inexact
from qiln.trace.calls import aware
from qiln.trace.core import current


def _over_basis(
    like: Operand, derivative: Callable[[Builder, Operand], Sequence[Operand]]
) -> list[Operand]:
    """The derivative for each unit array of this type. The results have its shape in front."""
    builder = scratch_builder()
    counter, zero = Var(ir.INDEX, "direction"), Const(0, like.dtype)

    def along(is_one: Operand) -> list[Operand]:
        def from_one(inner: Builder, seeds: Sequence[Operand]) -> Sequence[Operand]:
            # The unit array's zeros are structural: one output has no part in another's row.
            unit = ops.select(inner, is_one, seeds[0], zero) if like.shape else seeds[0]
            return derivative(inner, unit)

        found = transforms.keeping_structural_zeros(builder, [Const(1, like.dtype)], from_one)
        return list(filter(None, found))

    if not like.shape:
        results = along(ir.TRUE)
    else:
        with builder.inside() as block:
            # Unit array number `counter` has its one where the flat index equals the counter.
            place = ir.linear_offset(identity_index(len(like.shape)), ir.dense_strides(like.shape))
            is_one = ops.ufunc(builder, "equal", ops.size(builder, place, like.shape), counter)
            body = block.region([counter], along(is_one))
        rows = transforms.map_over(builder, ir.product(like.shape), body)
        results = [ops.reshape(builder, each, (*like.shape, *each.shape[1:])) for each in rows]
    splice(builder.block.nodes)
    return results


def _assembled(diff: DiffOptions, recording: Recording, blocks: Sequence[Sequence[Operand]]) -> Any:
    """`blocks` has a row for each output, with a block for each input."""
    output, aux = without_aux(recording.result, diff.has_aux)
    rows = (diff.by_argnums(with_values(recording.inputs, map(fresh, row))) for row in blocks)
    jacobian = recording.spread(output, with_values(output, rows))
    return (jacobian, *recording.with_objects(aux)) if aux else jacobian


@pickled_as("jacrev", DiffOptions)
def _reverse(function: Any, diff: DiffOptions, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    trace, recording = current(), diff.record(function, args, kwargs)
    output, _ = without_aux(recording.result, diff.has_aux)
    values = values_in(output, "the result")
    for value in values:
        diff.require(value, "c" if diff.holomorphic else "f", "outputs")
    linear = LinearMap(recording, output)
    recording.write_back()

    def row(number: int, result: Operand) -> list[Operand]:
        def pull_back(builder: Builder, unit: Operand) -> list[Operand]:
            given = [unit if k == number else None for k in range(len(values))]
            return transforms.transpose(builder, Cloning().region(linear.region), given)

        found = iter(_over_basis(result, pull_back))
        return [
            next(found) if is_inexact(v) else ops.zeros(trace, v.dtype, (*result.shape, *v.shape))
            for v in recording.variables
        ]

    blocks = [row(k, operand_of(value)) for k, value in enumerate(values)]
    return _assembled(diff, recording, blocks)


@pickled_as("jacfwd", DiffOptions)
def _forward(function: Any, diff: DiffOptions, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    trace, recording = current(), diff.record(function, args, kwargs)
    output, _ = without_aux(recording.result, diff.has_aux)
    values = values_in(output, "the result")
    for value in values if diff.holomorphic else ():
        diff.require(value, "c", "outputs")
    outputs = list(map(operand_of, values))
    # Usually each direction runs the function again, without its prints, so nothing is saved.
    # Code that sees or changes Python's state must run once, so it saves residuals instead.
    linear = LinearMap(recording, output) if transforms.has_state(recording.nodes) else None
    again = Region((), () if linear else transforms.without_prints(recording.nodes), outputs)
    recording.write_back()

    def tangents_of(builder: Builder, var: Var, unit: Operand) -> Sequence[Operand | None]:
        if linear is None:
            copy = Cloning().region(again)
            return transforms.jvp(builder, copy.nodes, {var: unit}, copy.results)
        given = [unit if s is var else ops.zeros(builder, *s.type) for s in recording.seeds]
        found = iter(Cloning(linear.region.params, given).inline(builder, linear.region))
        return [next(found) if is_inexact(o) else None for o in outputs]

    def column(var: Var) -> list[Operand]:
        def push_forward(builder: Builder, unit: Operand) -> list[Operand]:
            tangents = tangents_of(builder, var, unit)
            refuse_custom_vjp(builder.block.nodes)
            return [
                ops.checked_cast(builder, t, o.shape, transforms.UNREPEATABLE)
                if t
                else ops.zeros(builder, *o.type)
                for t, o in zip(tangents, outputs, strict=True)
            ]

        # `_over_basis` puts the input's axes first, and they belong last.
        blocks, own = [], len(var.shape)
        for block in _over_basis(var, push_forward):
            index, rest = identity_index(len(block.shape)), len(block.shape) - own
            moved = (*index[rest:], *index[:rest]), (*block.shape[own:], *block.shape[:own])
            blocks.append(ops.view(trace, block, *moved))
        return blocks

    columns = list(map(column, recording.variables))
    blocks = [[each[k] for each in columns] for k in range(len(outputs))]
    return _assembled(diff, recording, blocks)


@aware
def jacrev(
    fun: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    method: str | None = None,
    h: Any = None,
) -> Function:
    """The Jacobian by reverse mode, which suits few outputs. The output's axes come first."""
    diff = DiffOptions.of("jacrev", argnums, has_aux, holomorphic, allow_int)
    return by_method(_reverse, fun, diff, method, h)


@aware
def jacfwd(
    fun: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    *,
    method: str | None = None,
    h: Any = None,
) -> Function:
    """The Jacobian by forward mode, which suits few inputs and saves nothing from loops."""
    diff = DiffOptions.of("jacfwd", argnums, has_aux, holomorphic)
    return by_method(_forward, fun, diff, method, h)


@aware
def hessian(
    fun: Function, argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Function:
    """The second derivatives: `jacfwd` of `jacrev`."""
    return jacfwd(jacrev(fun, argnums, has_aux, holomorphic), argnums, has_aux, holomorphic)
