"""A compiled function as a primitive of JAX's, with rules for JVPs, transposition and batching.

On concrete arrays the primitive calls the function at once. Where JAX stages it out, as under
`jax.jit`, it becomes a `jax.pure_callback`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from qiln.api.jit import Dispatcher
from qiln.interop.frameworks.calls import ArrayType, Call, Pullback, RefusedError, Values

_primitive = Primitive("qiln_call")
_primitive.multiple_results = True


@dataclass(frozen=True, eq=False)
class _Routine:
    """The primitive's parameter. Each operand starts with axes that broadcast to `batch`."""

    call: Call
    keys: tuple[Any, ...]
    """For each of the function's own values, its implementation if it is the data of a key."""
    batch: tuple[int, ...] = ()
    types: Sequence[ArrayType] | None = None
    """Those of one item's outputs, if they are known without a trace."""
    saved: Pullback | None = None
    """The transpose of this derivative, from a run that has happened already."""
    shortcut: Pullback | None = None
    """This derivative itself, likewise."""

    def __repr__(self) -> str:
        return str(getattr(self.call.function, "__name__", "function"))

    def given(self, operands: Values) -> list[Any]:
        """The function gets JAX's arrays, as it does outside a transformation."""
        own = [each if isinstance(each, jax.Array) else jax.device_put(each) for each in operands]
        for k, impl in enumerate(self.keys):
            own[k] = own[k] if impl is None else jax.random.wrap_key_data(own[k], impl=impl)
        return own

    def _run_item(self, operands: Values) -> Values:
        if self.shortcut:
            return self.shortcut(list(map(np.asarray, operands[self.call.primal_count :])))
        return self.call.run(self.given(operands))

    def run(self, *operands: Any) -> list[np.ndarray]:
        if not self.batch:
            return list(map(np.asarray, self._run_item(operands)))
        rank = len(self.batch)
        arrays = [np.broadcast_to(each, self.batch + each.shape[rank:]) for each in operands]
        items = [self._run_item([a[index] for a in arrays]) for index in np.ndindex(self.batch)]
        if not items:
            return [np.zeros(aval.shape, aval.dtype) for aval in _avals(*operands, routine=self)]
        if len({tuple(map(np.shape, item)) for item in items}) > 1:
            raise RefusedError(f"the results of {self} differ in size within a batch of jax.vmap")
        stacks = (np.stack(column) for column in zip(*items, strict=True))
        return [stack.reshape(self.batch + stack.shape[1:]) for stack in stacks]

    def type_of(self, value: Any) -> ArrayType:
        """The type of one item of an array or an abstract value."""
        return value.shape[len(self.batch) :], value.dtype


def _canonical(dtype: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(dtype)


def _is_inexact(value: Any) -> bool:
    return bool(value.dtype.kind in "fc")


def _to_jax(outputs: Values) -> list[Any]:
    # A copy, since the function may have returned an array that the user can still write to.
    return [jax.device_put(np.array(each, _canonical(each.dtype))) for each in outputs]


def _run(*operands: Any, routine: _Routine) -> list[Any]:
    return _to_jax(routine.run(*operands))


def _avals(*operands: Any, routine: _Routine) -> list[Any]:
    if (types := routine.types) is None:
        with jax.core.eval_context():
            examples = routine.given([np.zeros(*routine.type_of(each)) for each in operands])
            types = routine.call.types(examples, "jax.jit")
    return [
        jax.core.ShapedArray(routine.batch + shape, _canonical(dtype)) for shape, dtype in types
    ]


def _lower(context: Any, *operands: Any, routine: _Routine) -> Any:
    results = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in context.avals_out]

    def run(*arrays: Any) -> list[np.ndarray]:
        pairs = zip(routine.run(*arrays), results, strict=True)
        return [np.array(output, result.dtype) for output, result in pairs]

    callback = partial(jax.pure_callback, run, results)
    return mlir.lower_fun(callback, multiple_results=True)(context, *operands)


def _jvp(primals: Values, tangents: Values, *, routine: _Routine) -> tuple[Values, Values]:
    active = [k for k, each in enumerate(tangents) if type(each) is not ad.Zero]
    call, saved = routine.call, None
    is_concrete = not any(isinstance(each, jax.core.Tracer) for each in primals)
    if is_concrete and not (call.is_derivative or routine.batch):
        with jax.core.eval_context():
            found, saved = call.linearized(routine.given(primals), active)
            outputs = _to_jax(found)
    else:
        outputs = _primitive.bind(*primals, routine=routine)
    types = [routine.type_of(each) for each in outputs if _is_inexact(each)]
    derivative = _Routine(call.pushed_forward(active, len(primals)), routine.keys, routine.batch)
    derivative = replace(derivative, types=types, saved=saved)
    linear = (tangents[k] for k in active)
    moved = iter(_primitive.bind(*primals, *linear, routine=derivative) if types else ())
    return outputs, [
        next(moved) if _is_inexact(each) else ad.Zero(jax.typeof(each).to_tangent_aval())
        for each in outputs
    ]


def _transpose(cotangents: Values, *operands: Any, routine: _Routine) -> Values:
    call = routine.call
    if not call.is_derivative or any(map(ad.is_undefined_primal, operands[: call.primal_count])):
        raise RefusedError(f"JAX cannot transpose {routine}. Use qiln.linear_transpose")
    primals, linear = operands[: call.primal_count], operands[call.primal_count :]
    avals = [each.aval if ad.is_undefined_primal(each) else each for each in linear]
    types = list(map(routine.type_of, avals))
    other = _Routine(call.transposed(), routine.keys, routine.batch, types, None, routine.saved)
    found = _primitive.bind(*primals, *map(ad.instantiate_zeros, cotangents), routine=other)

    def summed(cotangent: Any, aval: Any) -> Any:
        """An operand that a whole batch shares gets the sum of its cotangents."""
        axes = tuple(k for k, size in enumerate(routine.batch) if aval.shape[k] != size)
        return cotangent.sum(axes, keepdims=True) if axes else cotangent

    return [None] * len(primals) + [
        summed(cotangent, aval) if ad.is_undefined_primal(each) else None
        for cotangent, aval, each in zip(found, avals, linear, strict=True)
    ]


def _batch(operands: Values, axes: Sequence[Any], *, routine: _Routine) -> tuple[Values, Values]:
    pairs = list(zip(operands, axes, strict=True))
    size = next(each.shape[axis] for each, axis in pairs if axis is not None)
    moved = [
        jax.numpy.expand_dims(each, 0) if axis is None else jax.numpy.moveaxis(each, axis, 0)
        for each, axis in pairs
    ]
    outputs = _primitive.bind(*moved, routine=replace(routine, batch=(size, *routine.batch)))
    return outputs, [0] * len(outputs)


_primitive.def_impl(_run)
_primitive.def_abstract_eval(_avals)
mlir.register_lowering(_primitive, _lower, cacheable=False)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch


def _is_key(value: Any) -> bool:
    return bool(jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key))


def apply(function: Dispatcher, args: Any, kwargs: Any) -> Any:
    __tracebackhide__ = True
    call, values = Call.of(
        "JAX", function, (args, kwargs), lambda x: isinstance(x, jax.core.Tracer)
    )
    keys = tuple(jax.random.key_impl(each) if _is_key(each) else None for each in values)
    operands = [jax.random.key_data(each) if _is_key(each) else each for each in values]
    return call.result(_primitive.bind(*operands, routine=_Routine(call, keys)))
