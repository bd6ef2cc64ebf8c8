"""Translates between qiln's sizes and JAX's symbolic dimensions.

JAX takes each symbol to be at least 1. A size that is known to be at least `k` is therefore shown
to it as `symbol + k - 1`, so that what JAX concludes holds for an empty array too.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax

from qiln.ir import Shape, Size, product
from qiln.numpy.base import new_shape
from qiln.trace.core import current

_SCOPE = jax.export.SymbolicScope()
"""With one scope for all calls, JAX's own caches of traces apply."""

_OPERATORS: dict[Any, Callable[..., Size]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.USub: operator.neg,
    ast.Pow: lambda base, exponent: product([base] * exponent.constant),
    "floordiv": operator.floordiv,
    "mod": lambda a, b: a - b * (a // b),
    "max": lambda a, b: b + current().facts.clamp(a - b),
    "min": lambda a, b: current().facts.minimum(a, b),
}


@cache
def _dimension(number: int, least: int) -> Any:
    (symbol,) = jax.export.symbolic_shape(f"s{number}", scope=_SCOPE)
    return symbol + (least - 1)


class Symbols:
    """The symbols of one call."""

    def __init__(self) -> None:
        self._dimensions: dict[Size, Any] = {}
        self._values: dict[str, Size] = {}
        self.has_integers = False
        """Whether one stands for an integer of the program's, which may be a huge size."""

    def dimension(self, size: Size, least: int) -> Any:
        if size.constant is not None:
            return size.constant
        if size not in self._dimensions:
            number = len(self._dimensions)
            self._dimensions[size] = _dimension(number, least)
            self._values[f"s{number}"] = size - (least - 1)
        return self._dimensions[size]

    def size(self, dimension: Any) -> Size:
        if not jax.export.is_symbolic_dim(dimension):
            return Size.of(operator.index(dimension))
        # Its text is the only public form of a dimension's structure.
        return self._evaluate(ast.parse(str(dimension).replace("^", "**"), mode="eval").body)

    def shape(self, dimensions: Sequence[Any]) -> Shape:
        sizes = tuple(map(self.size, dimensions))
        if self.has_integers:
            return new_shape(sizes)
        for size in sizes:
            current().facts.assume_extent(size)
        return sizes

    def _evaluate(self, node: ast.expr) -> Size:
        match node:
            case ast.Name(name):
                return self._values[name]
            case ast.BinOp(left, op, right):
                return _OPERATORS[type(op)](self._evaluate(left), self._evaluate(right))
            case ast.UnaryOp(sign, operand):
                return _OPERATORS[type(sign)](self._evaluate(operand))
            case ast.Call(ast.Name(name), args):
                return _OPERATORS[name](*map(self._evaluate, args))
        return Size.of(ast.literal_eval(node))
