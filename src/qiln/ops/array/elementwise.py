"""Ops that work element by element. Operands have the result's shape or are scalars.

Nothing promotes here: the front end converts operands first, so a node's dtypes are exact.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from qiln.ir import (
    BOOL,
    Builder,
    Const,
    DType,
    Evaluator,
    Node,
    Operand,
    Shape,
    Type,
    VerifyError,
    identity_index,
    is_object,
    require,
)
from qiln.ops.array.partials import PARTIALS, TRANSPOSES, chain_rule
from qiln.ops.core import (
    Batch,
    Batchable,
    Cotangents,
    Elements,
    Fusible,
    Linear,
    Tangent,
    Tangents,
    batched_type,
)


class Row(NamedTuple):
    """One ufunc of the IR. `kinds` are the NumPy dtype kinds that it takes."""

    function: Callable[..., Any]
    arity: int
    kinds: str
    cost: int
    result: str

    def result_dtype(self, dtype: DType) -> DType:
        if self.result == "real" and dtype.kind == "c":
            return np.dtype(f"f{dtype.itemsize // 2}")
        if self.result == "complex":
            return np.dtype(f"c{dtype.itemsize * 2}")
        fixed = {"bool": BOOL, "byte": np.dtype(np.uint8), "double": np.dtype(np.float64)}
        return fixed.get(self.result, dtype)


def _rows(names: str, kinds: str, cost: int = 1, result: str = "same") -> dict[str, Row]:
    functions = {name: getattr(np, name) for name in names.split()}
    return {n: Row(f, getattr(f, "nin", 1), kinds, cost, result) for n, f in functions.items()}


def _complex(real: Any, imag: Any) -> Any:
    result = np.empty(np.broadcast(real, imag).shape, np.result_type(real, np.complex64))
    result.real, result.imag = real, imag
    return result


def _from_math(function: Callable[[float], float]) -> Row:
    """A function of C's that NumPy lacks. The front end has ruled out its poles."""

    def safely(x: float) -> float:
        try:
            return function(x)
        except (OverflowError, ValueError):
            return math.inf

    return Row(np.vectorize(safely, [float]), 1, "f", 64, "same")


UFUNCS: dict[str, Row] = {
    **_rows("add multiply maximum minimum", "biufc"),
    **_rows("subtract negative", "iufc"),
    **_rows("absolute", "biufc", result="real"),
    **_rows("divide sqrt", "fc", 4),
    **_rows("floor_divide remainder fmod", "iuf", 16),
    **_rows("power", "iufc", 64),
    **_rows("equal not_equal less less_equal greater greater_equal", "biufc", result="bool"),
    **_rows("bitwise_and bitwise_or bitwise_xor invert", "biu"),
    **_rows("left_shift right_shift", "iu"),
    **_rows("bitwise_count", "iu", 4, "byte"),
    **_rows("gcd", "iu", 64),
    **_rows("floor ceil trunc rint copysign", "f"),
    **_rows("exp log sin cos tanh", "fc", 16),
    **_rows("tan arcsin arccos arctan sinh cosh", "fc", 24),
    **_rows("hypot expm1 log2 log1p arctan2", "f", 24),
    **_rows("arcsinh arccosh arctanh", "fc", 64),
    **_rows("exp2 log10 cbrt nextafter", "f", 64),
    **_rows("real imag", "c", 0, "real"),
    **{name: _from_math(getattr(math, name)) for name in ("erf", "erfc", "gamma", "lgamma")},
    "complex": Row(_complex, 2, "f", 0, "complex"),
    # Python's division of ints, which rounds only once.
    "ratio": Row(np.vectorize(lambda a, b: int(a) / int(b or 1), [float]), 2, "i", 6, "double"),
}


@dataclass(frozen=True)
class Elementwise(Fusible, Linear, Batchable):
    """The rules that all elementwise ops share."""

    def apply(self, dtype: DType, *values: Any) -> Any:
        raise NotImplementedError

    def verify(self, node: Node) -> None:
        shapes = {operand.shape for operand in node.operands}
        require(
            shapes <= {(), node.result.shape}, "operands are scalars or have the result's shape"
        )

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        result = self.apply(node.result.dtype, *values)
        shape = cx.shape(node.result.shape)
        return [result if np.shape(result) == shape else np.full(shape, result)]

    def reads(self, node: Node, operand: int) -> Shape | None:
        return identity_index(len(node.operands[operand].shape))

    def element(self, cx: Elements, node: Node, position: Shape) -> Operand:
        operands = [cx.at(operand, position) for operand in node.operands]
        return cx.builder.emit(self, operands, Type(node.result.dtype))

    def batch(self, cx: Batch, node: Node) -> Operand:
        shape = node.result.shape
        operands = [
            cx.stacked(o, shape) if o.shape or cx.is_batched(o) else o for o in node.operands
        ]
        return cx.builder.emit(self, operands, batched_type(cx, node))


@dataclass(frozen=True)
class Ufunc(Elementwise):
    """A row of `UFUNCS`, with NumPy's meaning. Integers wrap, and dividing one by zero gives 0."""

    function: str

    @property
    def name(self) -> str:
        return self.function

    def attributes(self) -> dict[str, Any]:
        return {}

    def cost(self, node: Node) -> int:
        return UFUNCS[self.function].cost * (4 if node.operands[0].dtype.kind == "c" else 1)

    def verify(self, node: Node) -> None:
        super().verify(node)
        row, dtype = UFUNCS[self.function], node.operands[0].dtype
        require(len(node.operands) == row.arity, f"it takes {row.arity} operands")
        require(all(o.dtype == dtype for o in node.operands), "operands have one dtype")
        if dtype.kind not in row.kinds:
            raise VerifyError(f"it is not defined for {dtype}")
        require(node.result.dtype == row.result_dtype(dtype), "the result's dtype is wrong")

    def apply(self, dtype: DType, *values: Any) -> Any:
        return UFUNCS[self.function].function(*values)

    @property
    def is_flat(self) -> bool:
        return not PARTIALS.get(self.function)

    def jvp(self, cx: Tangents, node: Node, *tangents: Tangent) -> Sequence[Tangent] | None:
        if self.function in ("add", "subtract", "complex") and None not in tangents:
            return super().jvp(cx, node, *tangents)
        return [chain_rule(cx, self.function, node.operands, node.result, tangents)]

    def is_linear(self, node: Node, linear: Sequence[bool]) -> bool:
        if self.function in ("multiply", "divide"):
            return not (linear[1] and (linear[0] or self.function == "divide"))
        return self.function in TRANSPOSES

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        terms = [cx.term(operand) for operand in (*cotangents, *node.operands)]
        for operand, rule in zip(node.operands, TRANSPOSES[self.function], strict=False):
            if cx.is_linear(operand):
                cx.add(operand, rule(*terms).operand)


@dataclass(frozen=True)
class Convert(Elementwise):
    """`astype`."""

    name = "convert"

    def verify(self, node: Node) -> None:
        super().verify(node)
        require(len(node.operands) == 1, "it takes one operand")

    def apply(self, dtype: DType, *values: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):
            return values[0].astype(dtype)

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        (source,) = node.operands
        cx.add(source, convert(cx.builder, cotangents[0], source.dtype))


@dataclass(frozen=True)
class Select(Elementwise):
    """`where(condition, if_true, if_false)`."""

    name = "select"

    def verify(self, node: Node) -> None:
        super().verify(node)
        condition, if_true, if_false = node.operands
        require(condition.dtype == BOOL, "the condition is boolean")
        require(if_true.dtype == if_false.dtype == node.result.dtype, "the cases have one dtype")

    def apply(self, dtype: DType, *values: Any) -> Any:
        return np.where(*values)

    def jvp(self, cx: Tangents, node: Node, *tangents: Tangent) -> Sequence[Tangent] | None:
        cases = (tangent or Const(0, node.result.dtype) for tangent in tangents[1:])
        return [select(cx.builder, node.operands[0], *cases)]

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        condition, *cases = node.operands
        pair = cotangents[0], Const(0, node.result.dtype)
        for case, order in zip(cases, (pair, pair[::-1]), strict=True):
            if cx.is_linear(case):
                cx.add(case, select(cx.builder, condition, *order))


@dataclass(frozen=True)
class Copy(Elementwise):
    """The operand's values in a place of their own. A scalar fills the result."""

    name = "copy"
    takes_objects = True

    def cost(self, node: Node) -> int:
        return 0

    def shareable(self, node: Node) -> bool:
        return False  # Programs copy in order to write.

    def verify(self, node: Node) -> None:
        super().verify(node)
        (source,) = node.operands
        require(source.dtype == node.result.dtype, "a copy keeps the dtype")

    def apply(self, dtype: DType, *values: Any) -> Any:
        return np.array(values[0])

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return values if is_object(node.result) else super().evaluate(cx, node, *values)

    def element(self, cx: Elements, node: Node, position: Shape) -> Operand:
        return cx.at(node.operands[0], position)

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        cx.add(node.operands[0], cotangents[0])


def _shape_of(operands: Sequence[Operand]) -> Shape:
    return next((operand.shape for operand in operands if operand.shape), ())


def ufunc(builder: Builder, name: str, *operands: Operand) -> Operand:
    dtype = UFUNCS[name].result_dtype(operands[0].dtype)
    return builder.emit(Ufunc(name), operands, Type(dtype, _shape_of(operands)))


def convert(builder: Builder, operand: Operand, dtype: DType) -> Operand:
    if operand.dtype == dtype:
        return operand
    if isinstance(operand, Const):
        return Const(Convert().apply(dtype, operand.value), dtype)
    return builder.emit(Convert(), [operand], Type(dtype, operand.shape))


def select(builder: Builder, condition: Operand, if_true: Operand, if_false: Operand) -> Operand:
    operands = (condition, if_true, if_false)
    return builder.emit(Select(), operands, Type(if_true.dtype, _shape_of(operands)))


def copy(builder: Builder, operand: Operand) -> Operand:
    return full(builder, operand, operand.shape)


def full(builder: Builder, value: Operand, shape: Shape) -> Operand:
    return builder.emit(Copy(), [value], Type(value.dtype, shape)) if shape else value


def zeros(builder: Builder, dtype: DType, shape: Shape) -> Operand:
    return full(builder, Const(0, dtype), shape)
