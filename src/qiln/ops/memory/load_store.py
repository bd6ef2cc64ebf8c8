"""Reading and writing a *shared array*: an ndarray that Python can see too.

    %x: f64[%n] = load<strided=False> %shared
    %first: f64 = view %x[0]
    store<strided=False> %shared[%i], %first

A load gives an ordinary value, which no later write changes. The back end reads the ndarray's own
memory for as long as that still holds the value, as `optimize/core/load_copies.py` describes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from qiln import ir
from qiln.ir import (
    BOOL,
    INDEX,
    Builder,
    Evaluator,
    Failure,
    Node,
    Operand,
    Shape,
    Type,
    frozen,
    require,
)
from qiln.ops.array import evaluate_index, verify_index

SHARED_ARRAY_CHANGED = Failure(
    ValueError, "Python changed the shape, dtype or layout of an array that compiled code is using"
)
READ_ONLY = Failure(ValueError, "assignment destination is read-only")


@frozen
class Access(ir.Op):
    """The base of these ops. The shared array is aligned, and C-contiguous unless `strided`."""

    takes_objects = True
    unique = True
    strided: bool

    def fits(self, shared: Any, dtype: ir.DType, rank: int) -> bool:
        return (
            isinstance(shared, np.ndarray)
            and (shared.dtype, shared.ndim) == (dtype, rank)
            and shared.flags.aligned
            and (self.strided or shared.flags.c_contiguous)
        )


class Contents(Access):
    """The base of `load` and `borrow`, which give the same value."""

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        (shared,), (dtype, shape) = values, node.result.type
        if not self.fits(shared, dtype, len(shape)) or shared.shape != cx.shape(shape):
            raise SHARED_ARRAY_CHANGED.exception((), node.location)
        return [np.array(shared)]


class Load(Contents):
    """The current contents of the shared array."""

    name = "load"
    effects = ir.Effect.READS

    def verify(self, node: Node) -> None:
        (shared,) = node.operands
        require(
            ir.is_object(shared) and not ir.is_object(node.result),
            "it reads numbers from an object",
        )


class Store(Access):
    """Writes the second operand into a window of the shared array, indexed as in `update`."""

    name = "store"
    effects = ir.Effect.WRITES | ir.Effect.RAISES
    indexed = True

    def verify(self, node: Node) -> None:
        shared, value = node.operands
        require(ir.is_object(shared) and not ir.is_object(value), "it writes numbers to an object")
        require(not node.results, "it gives nothing")
        require(node.sizes or not value.shape, "an array of rank 0 takes a scalar")
        verify_index(node.sizes, len(value.shape))
        require(ir.is_affine(node.sizes), "the index is affine")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        (shared, value), (dtype, window) = values, node.operands[1].type
        if not self.fits(shared, dtype, len(node.sizes)):
            raise SHARED_ARRAY_CHANGED.exception((), node.location)
        if not shared.flags.writeable:
            raise READ_ONLY.exception((), node.location)
        index = evaluate_index(cx, node.sizes, window)
        # The index was checked against the shape, so it can miss only if Python has changed that.
        if any(np.any((i < 0) | (i >= n)) for i, n in zip(index, shared.shape, strict=True)):
            raise SHARED_ARRAY_CHANGED.exception((), node.location)
        np.asarray(shared)[index] = value
        return []


@frozen
class Probe(Access):
    """Whether the first operand is an ndarray of this dtype that overlaps no other operand.

    One more result for each axis gives its shape, or zeros if the answer is no.
    """

    name = "probe"
    effects = ir.Effect.READS
    dtype: np.dtype
    writes: bool

    def verify(self, node: Node) -> None:
        fits, *sizes = node.results
        require(node.operands and all(map(ir.is_object, node.operands)), "it takes objects")
        require(self.dtype in ir.DTYPE_NAMES, "a shared array has a native dtype")
        require(fits.type == Type(BOOL), "the first result is a flag")
        require(all(size.type == INDEX for size in sizes), "the other results are sizes")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        (shared, *others), rank = values, len(node.results) - 1
        arrays = (other for other in others if isinstance(other, np.ndarray))
        fits = (
            self.fits(shared, self.dtype, rank)
            and (shared.flags.writeable or not self.writes)
            and not any(np.may_share_memory(shared, other) for other in arrays)
        )
        return [np.bool_(fits), *map(np.int64, shared.shape if fits else [0] * rank)]


class Borrow(Contents):
    """A load whose updates may happen in the shared array's own memory.

    A probe must have found the array writeable, and a store of the final value must follow.
    """

    name = "borrow"
    effects = ir.Effect.READS | ir.Effect.WRITES

    def verify(self, node: Node) -> None:
        (shared,) = node.operands
        require(ir.is_object(shared) and node.result.shape, "it takes an object and gives an array")
        require(not self.strided, "the shared array is contiguous")


def load(builder: Builder, shared: Operand, type: Type, strided: bool) -> ir.Var:
    return builder.emit(Load(bool(strided)), [shared], type)


def store(builder: Builder, shared: Operand, index: Shape, value: Operand, strided: bool) -> None:
    builder.emit_several(Store(bool(strided)), [shared, value], (), index)
