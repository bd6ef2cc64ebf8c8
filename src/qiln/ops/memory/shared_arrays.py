"""Reading and writing an ndarray that Python can see too. That object is the array's *home*.

    %x: f64[%n] = load<strided=False> %home
    %first: f64 = view %x[0]
    store<strided=False> %home[%i], %first

A load gives a value like any other, which no later write changes. The back end reads the home's
own memory for as long as that is the same, as `optimize/core/load_copies.py` describes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qiln.ir import (
    BOOL,
    DTYPE_NAMES,
    INDEX,
    Builder,
    DType,
    Effect,
    Evaluator,
    Failure,
    Node,
    Op,
    Operand,
    Shape,
    Type,
    Var,
    is_affine,
    is_object,
    require,
)
from qiln.ops.array import evaluate_index, verify_index

HOME_CHANGED = Failure(
    ValueError, "Python changed the shape, dtype or layout of an array that compiled code is using"
)
READ_ONLY = Failure(ValueError, "assignment destination is read-only")


@dataclass(frozen=True)
class Access(Op):
    """What these ops share. The home is aligned, and C-contiguous unless it is `strided`."""

    takes_objects = True
    strided: bool

    def shareable(self, node: Node) -> bool:
        return False

    def fits(self, home: Any, dtype: DType, rank: int) -> bool:
        return (
            isinstance(home, np.ndarray)
            and (home.dtype, home.ndim) == (dtype, rank)
            and home.flags.aligned
            and (self.strided or home.flags.c_contiguous)
        )


@dataclass(frozen=True)
class Load(Access):
    """What the home holds now."""

    name = "load"
    effects = Effect.READS

    def verify(self, node: Node) -> None:
        (home,) = node.operands
        require(is_object(home) and not is_object(node.result), "it reads numbers from an object")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        (home,), (dtype, shape) = values, node.result.type
        if not self.fits(home, dtype, len(shape)) or home.shape != cx.shape(shape):
            raise HOME_CHANGED.exception((), node.location)
        return [np.array(home)]


@dataclass(frozen=True)
class Store(Access):
    """Writes the second operand into a window of the home, which the index opens as in `update`."""

    name = "store"
    effects = Effect.WRITES | Effect.RAISES
    indexed = True

    def verify(self, node: Node) -> None:
        home, value = node.operands
        require(is_object(home) and not is_object(value), "it writes numbers to an object")
        require(not node.results, "it gives nothing")
        require(node.sizes or not value.shape, "an array of rank 0 takes a scalar")
        verify_index(node.sizes, len(value.shape))
        require(is_affine(node.sizes), "the index is affine")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        (home, value), (dtype, window) = values, node.operands[1].type
        if not self.fits(home, dtype, len(node.sizes)):
            raise HOME_CHANGED.exception((), node.location)
        if not home.flags.writeable:
            raise READ_ONLY.exception((), node.location)
        index = evaluate_index(cx, node.sizes, window)
        if any(np.any((i < 0) | (i >= n)) for i, n in zip(index, home.shape, strict=True)):
            raise HOME_CHANGED.exception((), node.location)
        np.asarray(home)[index] = value
        return []


@dataclass(frozen=True)
class Probe(Access):
    """Whether the first operand is a home of this dtype that overlaps none of the other operands.

    One more result for each axis gives its shape, or zeros if the answer is no.
    """

    name = "probe"
    effects = Effect.READS
    dtype: np.dtype
    writes: bool

    def verify(self, node: Node) -> None:
        fits, *sizes = node.results
        require(node.operands and all(map(is_object, node.operands)), "it takes objects")
        require(self.dtype in DTYPE_NAMES, "a home has a native dtype")
        require(fits.type == Type(BOOL), "the first result is a flag")
        require(all(size.type == INDEX for size in sizes), "the other results are sizes")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        (home, *others), rank = values, len(node.results) - 1
        fits = (
            self.fits(home, self.dtype, rank)
            and (home.flags.writeable or not self.writes)
            and not any(isinstance(o, np.ndarray) and np.may_share_memory(home, o) for o in others)
        )
        return [np.bool_(fits), *map(np.int64, home.shape if fits else [0] * rank)]


@dataclass(frozen=True)
class Borrow(Access):
    """A load whose updates may happen in the home's own memory, as the borrowing pass needs.

    A probe must have found the home writeable, and a store of the final value must follow.
    """

    name = "borrow"
    effects = Effect.READS | Effect.WRITES

    def verify(self, node: Node) -> None:
        (home,) = node.operands
        require(is_object(home) and node.result.shape, "it takes an object and gives an array")
        require(not self.strided, "the home is contiguous")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return Load(self.strided).evaluate(cx, node, *values)


def load(builder: Builder, home: Operand, type: Type, strided: bool) -> Var:
    return builder.emit(Load(bool(strided)), [home], type)


def store(builder: Builder, home: Operand, index: Shape, value: Operand, strided: bool) -> None:
    builder.add(Node(Store(bool(strided)), [home, value], (), index, (), builder.here()))
