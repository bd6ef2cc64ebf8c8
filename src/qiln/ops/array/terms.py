"""Operators and methods that emit ops, so that a derivative rule reads like its formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from qiln import ir
from qiln.ir import BOOL, ONE, Builder, Const, DType, Operand, Shape, Size, Type, identity_index
from qiln.ops.array.checks import check
from qiln.ops.array.constructors import size
from qiln.ops.array.data_movement import concatenate
from qiln.ops.array.derivative_control import Kink, StopGradient
from qiln.ops.array.elementwise import convert, full, select, ufunc, zeros
from qiln.ops.array.indexing import cast, reshape, view
from qiln.ops.array.matrix_multiply import matmul, transposed
from qiln.ops.array.numpy_calls import LAPACK, UfuncLoop
from qiln.ops.array.reductions import accumulate, flip, reduce, without
from qiln.ops.array.ufunc_table import UFUNCS
from qiln.ops.core import Formula, branch, for_range


class Term(Formula):
    """An operand and its builder. Every ufunc of the IR is a method, which promotes dtypes."""

    def __init__(self, builder: Builder, operand: Operand) -> None:
        self.builder, self.operand = builder, operand
        self.dtype, self.shape = operand.type

    def of(self, operand: Operand) -> Term:
        return Term(self.builder, operand)

    def like(self, number: Any) -> Term:
        return self.of(Const(number, self.dtype))

    def _alike(self, values: Sequence[Any]) -> list[Operand]:
        """The terms and Python numbers as operands of one dtype. Only the terms decide it."""
        dtype = np.result_type(*(value.dtype for value in values if isinstance(value, Term)))
        return [v.astype(dtype).operand if isinstance(v, Term) else Const(v, dtype) for v in values]

    def apply(self, name: str, *values: Any) -> Term:
        return self.of(ufunc(self.builder, name, *self._alike(values)))

    def __getattr__(self, name: str) -> Callable[..., Term]:
        if name not in UFUNCS:
            raise AttributeError(name)
        return partial(self.apply, name, self)

    def astype(self, dtype: DType) -> Term:
        return self.of(convert(self.builder, self.operand, dtype))

    def where(self, if_true: Any, if_false: Any) -> Term:
        return self.of(select(self.builder, self.operand, *self._alike([if_true, if_false])))

    def nonzero(self) -> Term:
        """The term with ones for its zeros, to divide by where the result at zero is unused."""
        return self.equal(0).where(1, self)

    def conjugate(self) -> Term:
        return self.real.complex(-self.imag) if self.dtype.kind == "c" else self

    def reduce(self, function: str, *axes: int) -> Term:
        return self.of(reduce(self.builder, function, self.operand, axes))

    def sum(self, *axes: int) -> Term:
        return self.reduce("add", *axes)

    def view(self, index: Sequence[Size], shape: Sequence[Size]) -> Term:
        return self.of(view(self.builder, self.operand, tuple(index), tuple(shape)))

    def cast(self, shape: Shape) -> Term:
        return self.of(cast(self.builder, self.operand, shape))

    def repeated(self, axes: Sequence[int], shape: Shape) -> Term:
        """The result of a reduction along `axes`, broadcast back to `shape`."""
        if not self.shape:
            return self.of(full(self.builder, self.operand, shape))
        return self.view(without(identity_index(len(shape)), axes), shape)

    def product_of_others(self, axes: Sequence[int]) -> Term:
        """For each element, the product of the others along the axes. It never divides."""
        # Join the axes into one row. Then multiply the running products from its two ends.
        builder, rank = self.builder, len(self.shape)
        order = [*(k for k in range(rank) if k not in axes), *axes]
        index, kept = identity_index(rank), without(self.shape, axes)
        moved = self.view(
            [index[order.index(k)] for k in range(rank)], [self.shape[k] for k in order]
        )
        rows = reshape(builder, moved.operand, (*kept, ir.product(self.shape[k] for k in axes)))
        last, ones = len(kept), full(builder, Const(1, self.dtype), (*kept, ONE))

        def before(row: Operand) -> Operand:
            running = accumulate(builder, "multiply", concatenate(builder, [ones, row], last), last)
            return view(builder, running, identity_index(last + 1), row.shape)

        after = flip(builder, before(flip(builder, rows, last)), last)
        both = reshape(builder, ufunc(builder, "multiply", before(rows), after), moved.shape)
        return self.of(both).view([index[k] for k in order], self.shape)

    def choose(self, if_true: Callable[[], Term], if_false: Callable[[], Term]) -> Term:
        """Compute `if_true` if any element of this term is true, and otherwise `if_false`."""
        holds = self.reduce("bitwise_or", *range(len(self.shape))).operand
        arms = (lambda: [if_true().operand]), (lambda: [if_false().operand])
        return self.of(branch(self.builder, holds, *arms)[0])

    def total_of(self, term: Callable[[Term], Term], type: Type) -> Term:
        """The sum of `term(k)` for each `k` from 0 up to, but not including, this integer."""

        def add(k: Size, total: Operand) -> list[Operand]:
            return [(self.of(total) + term(self.size(k))).operand]

        initial = [zeros(self.builder, *type)]
        return self.of(for_range(self.builder, ir.size_of(self.operand), initial, add)[0])

    def fixed(self) -> Term:
        """The same value, with a derivative of zero."""
        return self.of(self.builder.emit(StopGradient(), [self.operand], self.operand.type))

    def kink(self, source: Term) -> Term:
        """The same value, with a derivative of NaN where `source` is zero."""
        return self.of(self.builder.emit(Kink(), [self.operand, source.operand], self.operand.type))

    def size(self, value: Size, shape: Shape = ()) -> Term:
        return self.of(size(self.builder, value, shape))

    def require(self, failure: ir.Failure) -> None:
        check(self.builder, self.operand, failure)

    # The rest is for stacks of matrices, and of vectors, as LAPACK's loops take them.

    def __matmul__(self, other: Term) -> Term:
        return self.of(matmul(self.builder, *self._alike([self, other])))

    @property
    def T(self) -> Term:
        return self.of(transposed(self.builder, self.operand))

    @property
    def H(self) -> Term:
        return self.T.conjugate()

    def diagonal(self) -> Term:
        stack, i = identity_index(2)
        return self.view((stack, i, i), self.shape[:2])

    def by_row(self, like: Term) -> Term:
        """A vector as a matrix that has its element `i` all along row `i`."""
        return self.repeated([2], like.shape)

    def by_column(self, like: Term) -> Term:
        return self.repeated([1], like.shape)

    def offsets(self) -> Term:
        """Each element's row minus its column."""
        _, row, column = identity_index(3)
        return self.size(row - column, self.shape)

    def lapack(self, name: str, sizes: Shape, cores: Sequence[Shape], *others: Term) -> list[Term]:
        """`sizes` are the loop's dimensions, and `cores` the results' shapes, without the stack."""
        operands = self._alike([self, *others])
        function = UfuncLoop(f"{LAPACK}.{name}", "").function
        types = next(t for t in function.types if t[0] == operands[0].dtype.char)
        pairs = zip(types.partition("->")[2], cores, strict=True)
        results = [Type(np.dtype(char), (self.shape[0], *core)) for char, core in pairs]
        op, sizes = UfuncLoop(f"{LAPACK}.{name}", types), (self.shape[0], *sizes)
        found = self.builder.emit_several(op, operands, [*results, Type(BOOL)], sizes)
        return list(map(self.of, found[:-1]))
