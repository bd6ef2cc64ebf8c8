"""The table of primitives, and the loop that takes a jaxpr through it.

A rule gets its `Equation` and a NumPy array for each operand, and computes with NumPy's functions
or with ops. Its results are then given the dtypes and the shapes that JAX has inferred:

    @rule("rev")
    def _reverse(equation, x):
        return np.flip(x, equation["dimensions"])

qiln differentiates what a rule emits. A rule with `jax_derivative` uses JAX's derivative instead.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core as jaxprs

from qiln import ops
from qiln.api.autodiff import custom_jvp, is_perturbed
from qiln.api.core import operand_of, with_items
from qiln.interop.jax.core import KeyArray, NoRule, Symbols, held_dtype, in_jax, internals
from qiln.ir import Operand, Shape, Type, is_inexact
from qiln.numpy.base import new_array
from qiln.trace.calls import Direct
from qiln.trace.core import Array, Function, current

RULES: dict[str, Callable[..., Any]] = {}


def rule(*names: str, jax_derivative: bool = False) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        def with_derivative(equation: Equation, *arrays: Array) -> Any:
            return equation.with_jax_derivative(function, arrays)

        RULES.update(dict.fromkeys(names, with_derivative if jax_derivative else function))
        return function

    return register


def _operand(value: Any) -> Operand:
    return value if isinstance(value, Operand) else operand_of(value)


def may_vary(array: Array) -> bool:
    """Whether a derivative may come to pass through it."""
    trace, operand = current(), array.read()
    if not trace.derivatives.order or not is_inexact(operand):
        return False
    return trace.options.standalone or is_perturbed(operand)


class Importer:
    """Imports the jaxprs of one call, whose dimensions mention these symbols."""

    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols

    def conformed(self, value: Any, aval: Any) -> Array:
        """The value with the dtype that JAX gives it, and its spelling of the sizes."""
        trace, shape = current(), self.symbols.shape(aval.shape)
        operand = ops.convert(trace, _operand(value), held_dtype(aval.dtype))
        return new_array((ops.cast if operand.shape else ops.full)(trace, operand, shape))

    def _constant(self, value: Any, aval: Any) -> Array:
        dtype = held_dtype(aval.dtype)
        if aval.dtype == jax.dtypes.float0:
            return self.conformed(False, aval)
        data = KeyArray.data_of(value) if internals.is_threefry(aval.dtype) else value
        return new_array(ops.constant(current(), np.asarray(data).astype(dtype)))

    def run(self, jaxpr: Any, values: Sequence[Any]) -> list[Array]:
        known: dict[Any, Array] = {}
        if isinstance(jaxpr, jaxprs.ClosedJaxpr):
            pairs = zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True)
            known, jaxpr = {var: self._constant(c, var.aval) for var, c in pairs}, jaxpr.jaxpr

        def read(var: Any) -> Array:
            is_literal = isinstance(var, jaxprs.Literal)
            return self._constant(var.val, var.aval) if is_literal else known[var]

        def define(variables: Sequence[Any], results: Sequence[Any]) -> None:
            for var, result in zip(variables, results, strict=True):
                known[var] = self.conformed(result, var.aval)

        define(jaxpr.invars, values)
        for each in jaxpr.eqns:
            equation = Equation(self, jaxpr, each)
            if (apply := RULES.get(each.primitive.name)) is None:
                raise equation.no_rule()
            define(each.outvars, equation.listed(apply(equation, *map(read, each.invars))))
        return list(map(read, jaxpr.outvars))

    def inline(self, function: Any, avals: Sequence[Any], values: Sequence[Any]) -> list[Array]:
        """Has JAX trace a function for arguments of these types, and imports that."""
        with in_jax():
            types = [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals]
            jaxpr = jax.make_jaxpr(function)(*types)
        return self.run(jaxpr, values)


class Equation:
    """One use of a primitive. Indexing it gives a parameter."""

    def __init__(self, importer: Importer, jaxpr: Any, source: Any) -> None:
        self.importer, self._jaxpr, self._source = importer, jaxpr, source
        self.name: str = source.primitive.name
        self.avals = [var.aval for var in source.invars]

    def __getitem__(self, name: str) -> Any:
        return self._source.params.get(name)

    def sizes(self, dimensions: Sequence[Any]) -> Shape:
        return tuple(map(self.importer.symbols.size, dimensions))

    @property
    def types(self) -> list[Type]:
        """Those of the results."""
        avals = (var.aval for var in self._source.outvars)
        return [Type(held_dtype(a.dtype), self.importer.symbols.shape(a.shape)) for a in avals]

    @property
    def type(self) -> Type:
        return self.types[0]

    def listed(self, results: Any) -> Sequence[Any]:
        return results if isinstance(results, list | tuple) else [results]

    def no_rule(self, case: str = "") -> NoRule:
        return NoRule(f"JAX's primitive {self.name}{case and f' {case}'}")

    def _bind(self, *operands: Any) -> Any:
        """Applies the primitive in JAX."""
        variables = [jaxprs.Var(aval) for aval in self.avals]
        source = self._source.replace(invars=variables)
        names = self._jaxpr.debug_info.with_unknown_names()
        alone = jaxprs.Jaxpr([], variables, source.outvars, [source], debug_info=names)
        return jaxprs.jaxpr_as_fun(jaxprs.ClosedJaxpr(alone, []))(*operands)

    def with_jax_derivative(self, function: Any, arrays: Sequence[Array]) -> Any:
        """Applies a rule as a function whose custom derivative is JAX's."""
        varied = [k for k, array in enumerate(arrays) if may_vary(array)]
        if not varied:
            return function(self, *arrays)
        outputs = [var.aval for var in self._source.outvars]

        def primal(*given: Array) -> list[Array]:
            results = self.listed(function(self, *with_items(arrays, varied, given)))
            return list(map(self.importer.conformed, results, outputs))

        def push_forward(*values: Any) -> Any:
            operands, tangents = values[: len(arrays)], values[len(arrays) :]
            results, slopes = jax.jvp(
                lambda *given: self._bind(*with_items(operands, varied, given)),
                [operands[k] for k in varied],
                list(tangents),
            )
            # The tangent of an integer has a dtype of its own. Any integer will do in its place.
            pairs = zip(results, slopes, strict=True)
            return results, [t if t.dtype == r.dtype else r for r, t in pairs]

        def derivative(given: Sequence[Array], tangents: Sequence[Array]) -> Any:
            avals = [*self.avals, *(self.avals[k] for k in varied)]
            values = [*with_items(arrays, varied, given), *tangents]
            found = self.importer.inline(push_forward, avals, values)
            return found[: len(outputs)], found[len(outputs) :]

        custom = custom_jvp(Direct(primal))
        custom.__name__ = self["name"] or self.name
        custom.defjvp(Direct(derivative))
        return custom(*(arrays[k] for k in varied))
