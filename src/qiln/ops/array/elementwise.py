"""Ops that work element by element. Operands have the result's shape or are scalars.

Nothing promotes here: the front end converts operands first, so a node's dtypes are exact.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from qiln import ir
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
    frozen,
    require,
)
from qiln.ops import core
from qiln.ops.array.ufunc_table import PARTIALS, TRANSPOSES, UFUNCS, chain_rule
from qiln.ops.core import Batch, Batchable, Cotangents, Elements, Fusible, Linear, Tangent, Tangents


class Elementwise(Fusible, Linear, Batchable):
    """The rules that all elementwise ops share."""

    def apply(self, dtype: DType, *values: Any) -> Any:
        """The op on NumPy's values. `dtype` is the result's."""
        raise NotImplementedError

    def verify(self, node: Node) -> None:
        shapes = {operand.shape for operand in node.operands}
        require(
            shapes <= {(), node.result.shape}, "operands are scalars or have the result's shape"
        )

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        result = self.apply(node.result.dtype, *values)
        shape = cx.shape(node.result.shape)
        # If all operands are scalars, the result may still be an array, which they fill.
        return [result if np.shape(result) == shape else np.full(shape, result)]

    def reads(self, node: Node, operand: int) -> Shape | None:
        return ir.identity_index(len(node.operands[operand].shape))

    def element(self, cx: Elements, node: Node, position: Shape) -> Operand:
        operands = [cx.at(operand, position) for operand in node.operands]
        return cx.builder.emit(self, operands, Type(node.result.dtype))

    def batch(self, cx: Batch, node: Node) -> Operand:
        shape = node.result.shape
        operands = [
            cx.stacked(o, shape) if o.shape or cx.is_batched(o) else o for o in node.operands
        ]
        return cx.builder.emit(self, operands, core.batched_type(cx, node))


@frozen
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
            raise ir.VerifyError(f"it is not defined for {dtype}")
        require(node.result.dtype == row.result_dtype(dtype), "the result's dtype is wrong")

    def apply(self, dtype: DType, *values: Any) -> Any:
        return UFUNCS[self.function].function(*values)

    @property
    def is_flat(self) -> bool:
        # Comparisons and integer functions have no entry, and step functions have an empty one.
        return not PARTIALS.get(self.function)

    def jvp(self, cx: Tangents, node: Node, *tangents: Tangent) -> Sequence[Tangent] | None:
        # With both tangents present, one op does what the chain rule would do in several.
        if self.function in ("add", "subtract", "complex") and None not in tangents:
            return super().jvp(cx, node, *tangents)
        return [chain_rule(cx, self.function, node.operands, node.result, tangents)]

    def is_linear(self, node: Node, linear: Sequence[bool]) -> bool:
        if self.function == "multiply":
            return not all(linear)
        if self.function == "divide":
            return not linear[1]
        return self.function in TRANSPOSES

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        terms = [cx.term(operand) for operand in (*cotangents, *node.operands)]
        for operand, rule in zip(node.operands, TRANSPOSES[self.function], strict=False):
            if cx.is_linear(operand):
                cx.add(operand, rule(*terms).operand)


class Convert(Elementwise):
    """`astype`."""

    name = "convert"

    def verify(self, node: Node) -> None:
        super().verify(node)
        require(len(node.operands) == 1, "it takes one operand")

    def apply(self, dtype: DType, *values: Any) -> Any:
        # NumPy warns when a cast drops an imaginary part or overflows. Compiled code does not.
        with warnings.catch_warnings(action="ignore"):
            return values[0].astype(dtype)

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        (source,) = node.operands
        cx.add(source, convert(cx.builder, cotangents[0], source.dtype))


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
        # Each case gets the cotangent where it was chosen, and zero elsewhere.
        for case, order in zip(cases, (pair, pair[::-1]), strict=True):
            if cx.is_linear(case):
                cx.add(case, select(cx.builder, condition, *order))


class Copy(Elementwise):
    """The operand's values in a new buffer. A scalar operand fills the result."""

    name = "copy"
    takes_objects = True
    unique = True  # A program makes a copy in order to write to it.

    def cost(self, node: Node) -> int:
        return 0

    def verify(self, node: Node) -> None:
        super().verify(node)
        (source,) = node.operands
        require(source.dtype == node.result.dtype, "a copy keeps the dtype")

    def apply(self, dtype: DType, *values: Any) -> Any:
        return np.array(values[0])

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return values if ir.is_object(node.result) else super().evaluate(cx, node, *values)

    def element(self, cx: Elements, node: Node, position: Shape) -> Operand:
        return cx.at(node.operands[0], position)

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        cx.add(node.operands[0], cotangents[0])


class Bitcast(Elementwise):
    """A float's bits as an integer of its width, or the reverse.

    A derivative could not follow a value through it, so the front end emits none where one may.
    """

    name = "bitcast"

    def verify(self, node: Node) -> None:
        super().verify(node)
        (source,), result = node.operands, node.result
        kinds = "".join(sorted(source.dtype.kind + result.dtype.kind))
        require(kinds in ("fi", "fu"), "it goes between a float and an integer")
        require(source.dtype.itemsize == result.dtype.itemsize, "it keeps the width")

    def apply(self, dtype: DType, *values: Any) -> Any:
        return values[0].view(dtype)

    def is_linear(self, node: Node, linear: Sequence[bool]) -> bool:
        return False


class IsStructuralZero(core.Composite, Elementwise):
    """Whether an element of a tangent or a cotangent is -0.0, in both parts if it is complex.

    That encodes a structural zero, as `transforms/sparsity.py` explains.
    """

    name = "is_structural_zero"

    def verify(self, node: Node) -> None:
        (source,) = node.operands
        require(source.dtype.kind in "fc", "it takes inexact numbers")
        require(node.result.type == (BOOL, source.shape), "it gives a boolean for each")

    def apply(self, dtype: DType, *values: Any) -> Any:
        (x,) = values
        return (x == 0) & np.signbit(x.real) & (np.signbit(x.imag) | np.isrealobj(x))

    def lower(self, builder: Builder, node: Node) -> Sequence[Operand]:
        (x,) = node.operands
        if x.dtype.kind == "c":
            parts = (ufunc(builder, part, x) for part in ("real", "imag"))
            tests: list[Operand] = [builder.emit(self, [part], node.result.type) for part in parts]
        else:
            # -0.0 compares equal to 0.0, so its sign is read with `copysign`.
            zero, sign = Const(0, x.dtype), ufunc(builder, "copysign", Const(1, x.dtype), x)
            tests = [ufunc(builder, "equal", x, zero), ufunc(builder, "less", sign, zero)]
        return [ufunc(builder, "bitwise_and", *tests)]

    @staticmethod
    def by_bits(builder: Builder, x: Operand) -> Sequence[Operand]:
        """A quicker test of real numbers, which exports lack: -0.0 has the least integer's bits."""
        whole = np.dtype(f"i{x.dtype.itemsize}")
        least = Const(np.iinfo(whole).min, whole)
        return [ufunc(builder, "equal", bitcast(builder, x, whole), least)]


def negative_zero(dtype: DType) -> Const:
    """The one number that leaves every other unchanged when it is added, +0.0 included."""
    return Const(complex(-0.0, -0.0) if dtype.kind == "c" else -0.0, dtype)


def _shape_of(operands: Sequence[Operand]) -> Shape:
    return next((operand.shape for operand in operands if operand.shape), ())


_ufunc_op = cache(Ufunc)
"""Ops are slow to make, and a dictionary compares identical ones at once."""


def ufunc(builder: Builder, name: str, *operands: Operand) -> Operand:
    dtype = UFUNCS[name].result_dtype(operands[0].dtype)
    return builder.emit(_ufunc_op(name), operands, Type(dtype, _shape_of(operands)))


def convert(builder: Builder, operand: Operand, dtype: DType) -> Operand:
    if operand.dtype == dtype:
        return operand
    if isinstance(operand, Const):
        return Const(Convert().apply(dtype, operand.value), dtype)
    return builder.emit(Convert(), [operand], Type(dtype, operand.shape))


def bitcast(builder: Builder, operand: Operand, dtype: DType) -> Operand:
    return builder.emit(Bitcast(), [operand], Type(dtype, operand.shape))


def select(builder: Builder, condition: Operand, if_true: Operand, if_false: Operand) -> Operand:
    operands = (condition, if_true, if_false)
    return builder.emit(Select(), operands, Type(if_true.dtype, _shape_of(operands)))


def copy(builder: Builder, operand: Operand) -> Operand:
    return full(builder, operand, operand.shape)


def full(builder: Builder, value: Operand, shape: Shape) -> Operand:
    return builder.emit(Copy(), [value], Type(value.dtype, shape)) if shape else value


def zeros(builder: Builder, dtype: DType, shape: Shape) -> Operand:
    return full(builder, Const(0, dtype), shape)


def is_structural_zero(builder: Builder, value: Operand) -> Operand:
    return builder.emit(IsStructuralZero(), [value], Type(BOOL, value.shape))
