"""The registers that hold a program's values at one point of a function, and its scalar ops."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from qiln import ir, ops
from qiln.ir import INT64, ZERO, Node, Operand, Shape, Size, Var, is_stretch_factor
from qiln.native.llvm import Code, Lanes, Number, lanes, ufunc_formulas, word


class ArrayRef(NamedTuple):
    """An array in memory. `buffer` is the header that counts references. Strides are in bytes."""

    buffer: str
    data: str
    strides: Shape


class Scope:
    """Maps values and sizes to registers, computing each size once.

    Inside a vector loop, a value that is the same in all lanes stays a scalar.
    """

    def __init__(self, code: Code) -> None:
        self.code = code
        self.known: ChainMap[Any, Any] = ChainMap()

    def nested(self) -> Scope:
        """A scope for code that may not run, and so cannot define anything for this one."""
        inner = Scope(self.code)
        inner.known = self.known.new_child()
        return inner

    def bind(self, var: Var, value: Number | ArrayRef) -> None:
        self.known[var] = value

    def load(self, var: Var, pointer: str) -> None:
        """Bind a scalar to what lies at this address."""
        self.bind(var, lanes.load(self.code, var.dtype, pointer))

    def bind_dense(self, var: Var, buffer: str, data: str) -> None:
        self.bind(var, ArrayRef(buffer, data, ir.dense_strides(var.shape, var.dtype.itemsize)))

    def new_var(self, type: ir.Type, value: Number | ArrayRef) -> Var:
        """A variable for a value that the program itself does not have."""
        self.bind(var := Var(type), value)
        return var

    def new_sizes(self, refs: Iterable[str]) -> Shape:
        return tuple(Size.of(self.new_var(ir.INDEX, word(self.code, ref))) for ref in refs)

    def run_time_strides(self, var: Operand, refs: Iterable[str]) -> Shape:
        """Strides from registers. One too few means that the last axis is contiguous."""
        return (*self.new_sizes(refs), Size.of(var.dtype.itemsize))[: len(var.shape)]

    def view(self, array: ArrayRef, index: Shape, rank: int) -> ArrayRef:
        """The part of an array at an affine index, which has `rank` axes of its own."""
        offset = ir.linear_offset(index, array.strides)
        (start,) = ir.compose([offset], [ZERO] * rank)
        data = self.code.offset(array.data, self.size(start).ref)
        strides = tuple(offset.coefficient(ir.axis(k)) for k in range(rank))
        return ArrayRef(array.buffer, data, strides)

    def array(self, operand: Operand) -> ArrayRef:
        value: ArrayRef = self.known[operand]
        return value

    def number(self, operand: Operand) -> Number:
        if isinstance(operand, ir.Const):
            return lanes.literal(self.code, operand.value, operand.dtype)
        value: Number = self.known[operand]
        return value

    def lanes(self, operand: Operand) -> Lanes:
        return self.number(operand).parts[0]

    def size(self, size: Size) -> Lanes:
        if size.constant is not None:
            return Lanes.of(self.code, size.constant, INT64)
        if isinstance(size.atom, Var):
            return self.lanes(size.atom)
        if size not in self.known:
            self.known[size] = self._compute(size)
        value: Lanes = self.known[size]
        return value

    def _compute(self, size: Size) -> Lanes:
        if isinstance(atom := size.atom, ir.Compound):
            if is_stretch_factor(atom):
                # This is 1 if its argument is nonzero, which one compare tells without a division.
                moves = _apply("not_equal", self.size(atom.parts[0]), self.size(ZERO))
                return ufunc_formulas.convert(moves, INT64).parts[0]
            parts = [self.size(part) for part in atom.parts]
            if isinstance(atom, ir.Clamp):
                return parts[0].intrinsic("smax", 0)
            terms = atom.parts[1].terms
            factors = [m for m, c in terms if c == 1 and len(m) == 1 and is_stretch_factor(m[0])]
            if len(factors) == len(terms) == 2:
                # The common length of two sizes divides by 0, 1 or 2, which a shift does faster.
                halved = _apply("right_shift", parts[0], parts[1] - 1).parts[0]
                return (parts[1] > 0).choose(halved, 0)
            return _apply("floor_divide", *parts).parts[0]
        # A polynomial is split in two, so that its halves are remembered and reused too.
        *others, (monomial, coefficient) = size.terms
        if others:
            halves = Size(dict(others)), Size({monomial: coefficient})
        elif coefficient != 1:
            halves = Size({monomial: 1}), Size.of(coefficient)
        else:
            # The youngest value goes last, so that a loop can reuse the product of the others.
            k = max(range(len(monomial)), key=lambda k: (not is_stretch_factor(monomial[k]), k))
            halves = Size({monomial[:k] + monomial[k + 1 :]: 1}), Size.of(monomial[k])
        return _apply("add" if others else "multiply", *map(self.size, halves)).parts[0]

    def saturated_product(self, factor: int, sizes: Shape) -> Lanes:
        """It is -1 if it overflows, which no allocation accepts."""
        factor *= math.prod(size.constant for size in sizes if size.constant is not None)
        total = Lanes.of(self.code, min(factor, 2**64 - 1), INT64)
        for size in sizes:
            if size.constant is None:
                arguments = total.typed, self.size(size).typed, ("i32", "0")
                total = total.held_in(self.code.call("i64", "llvm.umul.fix.sat.i64", *arguments))
        return total

    def compute(self, node: Node) -> None:
        """Emit an elementwise op or a size, on scalars or on lanes."""
        op, operands = node.op, [self.number(operand) for operand in node.operands]
        if isinstance(op, ops.SizeOf):
            value: Number = self.size(node.sizes[0])
        elif isinstance(op, ops.Ufunc):
            value = _apply(op.function, *operands)
        elif isinstance(op, ops.Bitcast):
            value = operands[0].parts[0].cast("bitcast", node.result.dtype)
        elif isinstance(op, ops.Select):
            condition, if_true, if_false = _aligned(operands)
            value = ufunc_formulas.select(condition.parts[0], if_true, if_false)
        else:
            assert isinstance(op, ops.Convert | ops.Copy), f"{op.name} has no native form"
            value = ufunc_formulas.convert(operands[0], node.result.dtype)
        self.bind(node.result, value)


def _aligned(operands: Sequence[Number]) -> list[Number]:
    count = max(operand.parts[0].count for operand in operands)
    return [lanes.spread(operand, count) for operand in operands]


def _apply(name: str, *operands: Number) -> Number:
    return ufunc_formulas.ufunc(name, *_aligned(operands))
