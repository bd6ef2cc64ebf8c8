"""Makes a loop collect what each iteration yields in arrays, as `scan` and `vmap` need.

for [%n]                        %0: f64[%n] = empty
  (%i: i64) {                   %1: f64[%n] = for [%n] %0
    ...                 ->        (%i: i64, %2: f64[%n]) {
    yield %y                        ...
  }                                 %3: f64[%n] = update %2[%i], %y
                                    yield %3
                                  }
"""

from __future__ import annotations

from qiln import ir, ops
from qiln.ir import INT64, ZERO, Builder, CompileError, Const, Node, Operand, Size, Type, Var

_RAGGED = ir.Failure(
    ValueError,
    "the results cannot be stacked: one has size {0} along an axis where another has size {1}",
)


def stack(builder: Builder, loop: Node) -> list[Operand]:
    """Emit a counted loop whose body yields its carries and then more values, and stack those.

    Where their sizes are known only inside the body, the first iteration sets them.
    """
    body, (count,), kept = loop.body, loop.sizes, len(loop.results)
    counter, values, inside = ops.boundary(loop).counter, body.results[kept:], body.defines
    if any(map(ir.is_object, values)):
        message = "Python objects cannot be stacked. Give numbers or arrays"
        raise CompileError(message, loop.location)
    carries = ops.Carries([Var(Type(v.dtype, (count, *v.shape))) for v in values], inside)
    initial = []
    for value in values:
        shape = (size if size.leaves.isdisjoint(inside) else ZERO for size in value.shape)
        initial.append(ops.empty(builder, value.dtype, (count, *shape)))
    operands = [*loop.operands, *carries.pack(builder, initial)]
    variables, results = carries.variables(), carries.variables()
    with builder.inside() as block:
        block.nodes += body.nodes
        filled = []
        for array, value in zip(carries.unpack(variables), values, strict=True):
            index = (Size.of(counter), *ir.identity_index(len(value.shape)))
            array = _fitted(builder, counter, array, value)
            filled.append(ops.update(builder, array, index, value))
        yields = [*body.results[:kept], *carries.pack(builder, filled)]
    regions = [block.region([*body.params, *variables], yields)]
    loop = loop.replace(operands=operands, results=[*loop.results, *results], regions=regions)
    builder.keep(loop)
    return carries.unpack(results)


def _fitted(builder: Builder, counter: Var, array: Operand, value: Operand) -> Operand:
    """The array with rows of the value's shape. The first iteration makes it, and others check."""
    shape = (array.shape[0], *value.shape)
    if shape == array.shape:
        return array
    (fitted,) = ops.branch(
        builder,
        ops.ufunc(builder, "equal", counter, Const(0, INT64)),
        lambda: [ops.empty(builder, value.dtype, shape)],
        lambda: [ops.checked_cast(builder, array, shape, _RAGGED)],
    )
    return fitted
