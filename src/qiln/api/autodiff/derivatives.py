"""`grad`, `jvp`, `vjp` and their relatives, with JAX's signatures and its rule for complex numbers.

The derivative is that of the path which the call takes. The function's effects and writes happen
exactly once, as in a plain call.

>>> f = lambda x: x**3
>>> print(qiln.grad(f)(2.0))
12.0
>>> print(*qiln.jvp(f, (2.0,), (0.5,)))
8.0 6.0
>>> y, pull_back = qiln.vjp(f, 2.0)
>>> print(y, *pull_back(0.5))
8.0 6.0

Each rule records the call, and hands its nodes to `qiln.transforms`. Forward mode replaces them by
nodes that also compute tangents. Reverse mode makes a `LinearMap` of those, and transposes it.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from qiln import ops, transforms
from qiln.api import core
from qiln.api.autodiff import finite_differences, linear
from qiln.api.autodiff.linear import LinearMap, slots
from qiln.api.autodiff.recorded_call import Recording
from qiln.api.core import Function, dtype, is_value, unified
from qiln.api.jit import pickled_as, transformed
from qiln.ir import Builder, Cloning, Operand, tree
from qiln.trace.calls import aware, call, inner_modes
from qiln.trace.control import describe
from qiln.trace.core import Tracer, active, current

Argnums = int | Sequence[int]
_HOLOMORPHIC = "Pass holomorphic=True for a holomorphic function of complex inputs and outputs"


class DiffOptions(NamedTuple):
    """The options of a derivative, and the name of the function that asks for it."""

    name: str
    argnums: int | tuple[int, ...] = 0
    has_aux: bool = False
    holomorphic: bool = False
    allow_int: bool = False

    @staticmethod
    def of(name: str, argnums: Argnums, *flags: bool) -> DiffOptions:
        if isinstance(argnums, Sequence):
            return DiffOptions(name, tuple(map(operator.index, argnums)), *map(bool, flags))
        return DiffOptions(name, operator.index(argnums), *map(bool, flags))

    def record(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Recording:
        """Check the arguments that are to be differentiated, and trace the call."""
        numbers = self.argnums if isinstance(self.argnums, tuple) else (self.argnums,)
        if not all(-len(args) <= k < len(args) for k in numbers):
            raise TypeError(
                f"differentiating with respect to argnums={self.argnums} needs more than the "
                f"{len(args)} positional arguments that were passed"
            )
        positions = [k % len(args) for k in numbers]
        if len(set(positions)) < len(positions):
            raise ValueError(f"argnums={self.argnums} names an argument twice")
        args = [unified(arg) if k in positions else arg for k, arg in enumerate(args)]
        # Forward mode has one real direction for each input, so `jacfwd` needs real inputs.
        kinds = "c" if self.holomorphic else "f" if self.name == "jacfwd" else "fc"
        for leaf in _leaves(self.name, [args[k] for k in positions]):
            if not (self.allow_int and dtype(leaf).kind in "biu"):
                self.require(leaf, kinds, "inputs")
        return Recording(function, args, kwargs, positions, self.name in ("jacfwd", "jacrev"))

    def require(self, leaf: Any, kinds: str, side: str) -> None:
        """Raise unless the leaf's dtype is of one of these kinds, as NumPy spells them."""
        if dtype(leaf).kind in kinds:
            return
        words = {"c": "complex-", "f": "real-", "fc": "real- or complex-"}[kinds]
        advice = _HOLOMORPHIC if dtype(leaf).kind in "fc" else "Use floats, such as 1.0 for 1"
        raise TypeError(
            f"{self.name} requires {words}valued {side}, but got {dtype(leaf)}. {advice}"
        )

    def by_argnums(self, derivatives: tuple[Any, ...]) -> Any:
        """The tuple of derivatives, or its only item if `argnums` is one number."""
        return derivatives if isinstance(self.argnums, tuple) else derivatives[0]


def _leaves(name: str, primals: Sequence[Any]) -> list[Any]:
    for leaf in tree.leaves(primals):
        core.require_fixed_length(leaf)
        if not is_value(leaf) and leaf is not None and not isinstance(leaf, str):
            raise TypeError(
                f"{name} differentiates numbers and arrays, in tuples, lists, dicts, named tuples "
                f"and dataclasses, but got {describe(leaf)}"
            )
    return core.value_leaves(primals)


def _record_all(name: str, function: Any, primals: Sequence[Any]) -> Recording:
    primals = unified(tuple(primals))
    _leaves(name, primals)
    return Recording(function, primals, {}, range(len(primals)), any_shape=name == "jvp")


def without_aux(result: Any, has_aux: bool) -> tuple[Any, tuple[Any, ...]]:
    """The output, and a tuple of the auxiliary data if there is any."""
    if not has_aux:
        return result, ()
    output, aux = core.as_pair(result, "with has_aux, the function must return a pair")
    return output, (aux,)


@pickled_as("grad", DiffOptions)
def _gradient(function: Any, diff: DiffOptions, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    recording = diff.record(function, args, kwargs)
    value, aux = without_aux(recording.result, diff.has_aux)
    complaint = "Gradient only defined for scalar-output functions. Output"
    if not is_value(value):
        raise TypeError(f"{complaint} was {describe(value)}")
    if core.rank(value):
        raise TypeError(f"{complaint} had shape {core.shape_text(value)}")
    diff.require(value, "c" if diff.holomorphic else "f", "outputs")
    derivative = LinearMap(recording, value)
    recording.write_back()
    # The gradient is the transpose of the derivative, applied to a cotangent of 1.
    gradient = diff.by_argnums(derivative.backward(Cloning(), 1.0))
    if diff.name == "grad":
        return (gradient, *aux) if aux else gradient
    return (value, *aux) if aux else value, gradient


@aware
def grad(
    fun: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    method: str | None = None,
    h: Any = None,
) -> Function:
    """The gradient of a function with a scalar result, by reverse mode.

    Args:
        argnums: The position of the argument to differentiate by, or a sequence of them.
        has_aux: The function returns its scalar and other data. So then does the gradient.
        holomorphic: The function is a holomorphic one from complex numbers to a complex number.
        allow_int: Integer inputs get zeros, and not an error.
        method: "fd" takes forward differences with the step `h`, which is 1e-7 by default.
    """
    diff = DiffOptions.of("grad", argnums, has_aux, holomorphic, allow_int)
    return finite_differences.by_method(_gradient, fun, diff, method, h)


@aware
def value_and_grad(
    fun: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    method: str | None = None,
    h: Any = None,
) -> Function:
    """Like `grad`, but gives the pair of the function's result and its gradient."""
    diff = DiffOptions.of("value_and_grad", argnums, has_aux, holomorphic, allow_int)
    return finite_differences.by_method(_gradient, fun, diff, method, h)


def _jvp(function: Any, has_aux: bool, args: Sequence[Any], _: Any) -> Any:
    primals, tangents = unified(tuple(map(tuple, args)))
    given = linear.tangents_for(slots(primals), tangents, "tangent", exact=True)
    linear.require_fixed_integers(slots(primals), tangents)
    recording = _record_all("jvp", function, primals)
    output, aux = without_aux(recording.result, has_aux)
    outputs = linear.inexact_operands(output)

    def push_forward(builder: Builder, seeds: Sequence[Operand]) -> Sequence[ops.Tangent]:
        paired = dict(zip(recording.seeds, seeds, strict=True))
        return transforms.jvp(builder, recording.nodes, paired, outputs)

    builder = core.scratch_builder()
    found = transforms.keeping_structural_zeros(builder, given, push_forward)
    linear.refuse_custom_vjp(builder.block.nodes)
    recording.replace(builder.block.nodes)
    recording.write_back()
    tangent = recording.spread(output, linear.filled(slots(output), found))
    return recording.with_objects(output), tangent, *recording.with_objects(aux)


@aware
def jvp(
    fun: Function,
    primals: Sequence[Any],
    tangents: Sequence[Any],
    has_aux: bool = False,
    *,
    method: str | None = None,
    h: Any = None,
) -> Any:
    """`fun(*primals)` and its derivative in the direction `tangents`, by forward mode."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("the primals and the tangents of jvp must be tuples or lists")
    if finite_differences.is_asked_for(method, h):
        return finite_differences.jvp(fun, primals, tangents, bool(has_aux), h)
    return transformed(_jvp, fun, bool(has_aux))(primals, tangents)


def _linearized(function: Any, options: tuple[str, bool], args: Sequence[Any], _: Any) -> Any:
    name, has_aux = options
    # The linear function may be differentiated later, and custom rules must reach that far.
    state = current().derivatives
    with core.assigned(state, order=state.order + 1):
        recording = _record_all(name, function, args)
    if recording.variables and not recording.seeds:  # All inputs are integers.
        DiffOptions(name).require(recording.variables[0], "fc", "inputs")
    output, aux = without_aux(recording.result, has_aux)
    derivative = LinearMap(recording, output)
    derivative.mark_integers(recording, output)
    recording.write_back()
    return output, derivative.function(transposed=name == "vjp"), *aux


@aware
def linearize(fun: Function, *primals: Any, has_aux: bool = False) -> Any:
    """`fun(*primals)`, and its derivative there as a linear function of the tangents."""
    return transformed(_linearized, fun, ("linearize", bool(has_aux)))(*primals)


@aware
def vjp(
    fun: Function, *primals: Any, has_aux: bool = False, method: str | None = None, h: Any = None
) -> Any:
    """`fun(*primals)`, and a function from its cotangent to the tuple of those of the primals."""
    if finite_differences.is_asked_for(method, h):
        return finite_differences.vjp(fun, primals, bool(has_aux), h)
    return transformed(_linearized, fun, ("vjp", bool(has_aux)))(*primals)


def _transposed(function: Any, _: None, args: Sequence[Any], __: Any) -> Any:
    zeros = []
    for leaf in _leaves("linear_transpose", args):
        DiffOptions("linear_transpose").require(leaf, "fc", "inputs")
        zeros.append(core.fresh(ops.zeros(current(), *core.type_of(leaf)), core.is_array(leaf)))
    # The zeros only give the types, so they must raise no floating-point error.
    with core.setting(inner_modes, None):
        recording = Recording(function, core.with_values(tuple(args), zeros), {}, range(len(args)))
    transforms.require_linear(recording.nodes, recording.seeds)
    return LinearMap(recording, recording.result).function(transposed=True)


@aware
def linear_transpose(fun: Function, *primals: Any) -> Function:
    """The transpose of a linear function. Only the shapes and dtypes of `primals` matter."""

    def example(leaf: Any) -> Any:
        described = not is_value(leaf) and hasattr(leaf, "shape") and hasattr(leaf, "dtype")
        zeros = np.zeros if active.get() is None else lambda *args: call(np.zeros, args, {})
        return zeros(leaf.shape, leaf.dtype) if described else leaf

    transpose: Function = transformed(_transposed, fun)(*tree.map_leaves(example, primals))
    return transpose


@aware
def stop_gradient(x: Any) -> Any:
    """A copy of a tree of numbers and arrays, with a derivative of zero."""

    def stopped(value: Any) -> Any:
        if not isinstance(value, Tracer):
            return value.copy() if core.is_array(value) else value
        operand = core.operand_of(value)
        return core.stand_in(value, current().emit(ops.StopGradient(), [operand], operand.type))

    x = unified(x)
    return core.with_values(x, map(stopped, core.values_in(x, "the argument of stop_gradient")))
