"""Derivatives with `method="fd"`: Catalyst's forward differences, `(f(x + h) - f(x)) / h`.

The function is only called, so it needs no derivative of its own and may call Python. It runs in a
loop over the elements of each input, and then once at the point itself.

>>> print(qiln.grad(lambda x: x * x, method="fd", h=0.5)(1.0))
2.5
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from qiln.api import core
from qiln.api.core import Function, dtype, rank, value_leaves, values_in, with_values
from qiln.api.jit import pickled_as, transformed
from qiln.api.lax import Stacking
from qiln.ir import Node, Size, Var, product, walk
from qiln.trace.calls import aware, call
from qiln.trace.core import Retrace, Tracer, current, integer
from qiln.trace.values import Object, conversions, new_site

_STEPS = {8: 1e-7, 4: 1e-3}
"""The default step, by the size of the float. Single precision would round Catalyst's away."""


class Differences(NamedTuple):
    """`name` is that of the derivative, which decides the form of the result."""

    name: str
    argnums: int | tuple[int, ...]
    has_aux: bool
    h: Any


def is_asked_for(method: str | None, h: Any) -> bool:
    """Check Catalyst's two options, and tell whether they choose finite differences."""
    if method not in (None, "auto", "fd"):
        raise ValueError(f"method must be 'auto' or 'fd', not {method!r}")
    if h is not None:
        is_real = core.is_scalar(h) and dtype(h).kind in "iuf"
        if not is_real or (not isinstance(h, Tracer) and not 0 < abs(h) < np.inf):
            raise ValueError("the step h must be a real number other than zero")
    return method == "fd"


def by_method(
    rule: Function, function: Function, diff: Any, method: str | None, h: Any
) -> Function:
    """The derivative that `diff` describes: by its exact rule, or else by differences."""
    if not is_asked_for(method, h):
        return transformed(rule, function, diff)
    if diff.holomorphic or diff.allow_int:
        raise ValueError("method='fd' takes real inputs, so it has no holomorphic or allow_int")
    return transformed(_estimated, function, Differences(diff.name, diff.argnums, diff.has_aux, h))


def _traced(value: Any) -> Any:
    """A copy of the value as a traced one, with the same Python type."""
    return core.stand_in(value, core.operand_of(value))


def _rounds(node: Node, moved: Var) -> bool:
    """Whether it gives single precision for a wider float that the moved input may change."""
    if node.regions or not any(var.dtype.char in "fF" for var in node.results):
        return False
    wide = (operand for operand in node.operands if operand.dtype.char in "dDO")
    return any(core.may_depend_on(operand, [moved]) for operand in wide)


class _SinglePrecision(set[Hashable]):
    """In the plan: the estimates whose function turned out to compute in single precision."""


class _Estimate:
    """A call's output, and `blocks` with a row for each output and a block for each input."""

    def __init__(self, function: Any, options: Differences, args: Any, kwargs: Any) -> None:
        self.function, self.options, self.args, self.kwargs = function, options, args, kwargs
        numbers = options.argnums if isinstance(options.argnums, tuple) else (options.argnums,)
        self.positions = [k % len(args) for k in numbers if -len(args) <= k < len(args)]
        if len(set(self.positions)) < len(numbers):
            raise TypeError(
                f"argnums={options.argnums} must name different ones of the {len(args)} "
                "positional arguments that were passed"
            )
        self.inputs = core.as_arrays(core.unified(tuple(args[k] for k in self.positions)))
        self.leaves = values_in(self.inputs, "an argument to differentiate by")
        for leaf in self.leaves:
            if dtype(leaf).kind != "f":
                raise TypeError(
                    f"{options.name} with method='fd' requires real-valued inputs, but got "
                    f"{dtype(leaf)}. Use floats, such as 1.0 for 1"
                )
        trace = current()
        site, coarse = new_site((trace.location, "fd")), trace.plan[_SinglePrecision]
        self.is_coarse, self.is_rounded = site in coarse, False
        # The moved calls get copies and come first, so only the last call writes to the inputs.
        columns = [self.moved_outputs(k) for k in range(len(self.leaves))]
        self.output, self.aux = self.at(self.inputs)
        # Single precision would round away the change that a float64 input's step makes.
        is_single = any(dtype(value).char in "fF" for value in value_leaves(self.output))
        if (is_single or self.is_rounded) and options.h is None and not self.is_coarse:
            coarse.add(site)
            raise Retrace
        self.blocks = [
            [
                self.slopes(leaf, value, moved[k])
                for leaf, moved in zip(self.leaves, columns, strict=True)
            ]
            for k, value in enumerate(values_in(self.output, "the result"))
        ]

    def step(self, leaf: Any) -> Any:
        default = _STEPS[4 if self.is_coarse else dtype(leaf).itemsize]
        return default if self.options.h is None else self.options.h

    def at(self, inputs: Sequence[Any]) -> tuple[Any, tuple[Any, ...]]:
        """The output for these inputs, and a tuple of the auxiliary data if there is any."""
        result = call(
            self.function, core.with_items(self.args, self.positions, inputs), self.kwargs
        )
        aux = []
        if self.options.has_aux:
            result, *aux = core.as_pair(result, "with has_aux, the function must return a pair")
        output = core.map_leaves(
            lambda leaf: conversions.real(leaf) if isinstance(leaf, Object) else leaf,
            core.as_arrays(core.unified(result)),
        )
        return output, tuple(aux)

    def moved_outputs(self, number: int) -> list[Any]:
        """The outputs with each element of one input moved in turn, along a new first axis."""
        leaf = self.leaves[number]

        def moved(counter: Size) -> Any:
            copies = list(map(_traced, self.leaves))
            if core.is_array(leaf):
                flat = np.ravel(copies[number]).copy()  # NumPy's array, even for one of JAX's.
                flat[integer(counter)] += self.step(leaf)
                copies[number] = flat.reshape(leaf.shape)
            else:
                copies[number] = copies[number] + self.step(leaf)
            start, span = core.marked(copies[number]), core.Span()
            copies[number] = core.stand_in(copies[number], start)
            output = self.at(with_values(self.inputs, copies))[0]
            self.is_rounded |= any(_rounds(node, start) for node in walk(span.nodes))
            return values_in(output, "the result")

        loop = Stacking(product(core.type_of(leaf).shape), moved, {}, batched=False)
        return loop.stacked()  # type: ignore[no-any-return]

    def slopes(self, leaf: Any, value: Any, moved: Any) -> Any:
        """One block of the Jacobian, which has the output's axes and then the input's."""
        if dtype(value).kind not in "fc":
            wanted = f"{self.options.name} requires real- or complex-valued outputs"
            raise TypeError(f"{wanted}, but got {dtype(value)}")
        slopes = np.moveaxis((moved - value) / self.step(leaf), 0, -1)
        shape = (*getattr(value, "shape", ()), *getattr(leaf, "shape", ()))
        kind = dtype(leaf) if dtype(value).kind == "f" else dtype(value)
        return core.fresh(core.operand_of(slopes.reshape(shape).astype(kind)))


@pickled_as("finite differences", Differences)
def _estimated(function: Any, options: Differences, args: Any, kwargs: Any) -> Any:
    """The rule of `grad`, `value_and_grad` and the Jacobians."""
    found = _Estimate(function, options, args, kwargs)
    output, aux = found.output, found.aux
    is_number = core.is_scalar(output) and dtype(output).kind == "f"
    is_gradient = options.name in ("grad", "value_and_grad")
    if is_gradient and not is_number:
        raise TypeError(
            "Gradient only defined for scalar-output functions. Output was "
            f"{core.type_text(output)}"
        )
    rows = (with_values(found.inputs, row) for row in found.blocks)
    is_tuple = isinstance(options.argnums, tuple)
    parts = (row if is_tuple else row[0] for row in rows)
    # A gradient is an array of the input's library, and a Jacobian one of the output's.
    derivative = next(parts) if is_gradient else with_values(output, parts)
    if options.name == "value_and_grad":
        return (output, *aux) if aux else output, derivative
    return (derivative, *aux) if aux else derivative


def _summed(pairs: Sequence[tuple[Any, Any]], axes: Sequence[int]) -> Any:
    """The sum of the products of each pair, over so many of their inner axes."""
    products = (
        np.tensordot(a, b, k) if k else a * b for (a, b), k in zip(pairs, axes, strict=True)
    )
    return reduce(operator.add, products)[()]


def _matching(given: Any, like: Any, what: str) -> list[Any]:
    """The values of a tangent or a cotangent, which must have the ranks of those of `like`."""
    values = value_leaves(core.as_arrays(given))
    if list(map(rank, values)) != list(map(rank, value_leaves(like))):
        raise TypeError(
            f"the {what} must match the values that they belong to, in number and shape"
        )
    return values


def _pushed_forward(function: Any, options: Differences, args: Any, _: Any) -> Any:
    primals, tangents = core.unified(tuple(map(tuple, args)))
    given, found = (
        _matching(tangents, primals, "tangents"),
        _Estimate(function, options, primals, {}),
    )
    ranks = list(map(rank, given))
    changes = (_summed(list(zip(row, given, strict=True)), ranks) for row in found.blocks)
    return found.output, with_values(found.output, changes), *found.aux


def jvp(function: Function, primals: Any, tangents: Any, has_aux: bool, h: Any) -> Any:
    options = Differences("jvp", tuple(range(len(primals))), has_aux, h)
    return transformed(_pushed_forward, function, options)(primals, tangents)


def _recorded(function: Any, options: Differences, args: Any, _: Any) -> Any:
    found = _Estimate(function, options, args, {})
    return found.output, found.inputs, core.map_leaves(lambda x: x, found.blocks), found.aux


def _summed_back(_: Any, options: None, args: Any, kwargs: Any) -> Any:
    output, inputs, blocks, cotangent = args
    given = _matching(cotangent, output, "cotangents")
    ranks = list(map(rank, given))
    sums = (
        _summed(list(zip(given, each, strict=True)), ranks) for each in zip(*blocks, strict=True)
    )
    return with_values(inputs, (each.real for each in sums))


@aware
def _pulled_back(output: Any, inputs: Any, blocks: Any, cotangent: Any) -> Any:
    """It is compiled even outside a trace, since only a trace knows other libraries' arrays."""
    return transformed(_summed_back, _pulled_back)(output, inputs, blocks, cotangent)


def vjp(function: Function, primals: Any, has_aux: bool, h: Any) -> Any:
    options = Differences("vjp", tuple(range(len(primals))), has_aux, h)
    output, inputs, blocks, aux = transformed(_recorded, function, options)(*primals)
    return output, core.born_if_traced(partial(_pulled_back, output, inputs, blocks)), *aux
