"""The complex values of the runtime's language, which have `+`, `-`, `*` and the `METHODS`.

A *number* is one complex128: a float or complex literal, or an element of `Floats` or `Complexes`.
A *vector* is one or more neighbouring elements of the library's dtype. The parts stay interleaved,
as NumPy holds them, so a product takes one shuffle and two multiplies.
"""

from __future__ import annotations

from qiln.ir import FLOAT64, INT64, DType
from qiln.native.llvm import Code, Lanes, llvm_type, vector_math

METHODS = ("conj", "scaled", "signed", "to_double", "sum", "cis", "imag", "exceeds")


class ComplexVector:
    def __init__(self, parts: Lanes) -> None:
        self.parts, self.code = parts, parts.code

    @staticmethod
    def of(code: Code, value: complex) -> ComplexVector:
        return _join(*(Lanes.of(code, part, FLOAT64) for part in (value.real, value.imag)))

    @staticmethod
    def load(code: Code, word: str, dtype: DType, count: int) -> ComplexVector:
        """So many elements, whose parts have this dtype."""
        pointer, type = code.let(f"inttoptr i64 {word} to ptr"), llvm_type(dtype, 2 * count)
        ref = code.let(f"load {type}, ptr {pointer}, align 4")
        return ComplexVector(Lanes(code, dtype, 2 * count, ref))

    @staticmethod
    def load_number(code: Code, word: str, real_only: bool) -> ComplexVector:
        if not real_only:
            return ComplexVector.load(code, word, FLOAT64, 1)
        pointer = code.let(f"inttoptr i64 {word} to ptr")
        real = Lanes(code, FLOAT64, 1, code.let(f"load double, ptr {pointer}"))
        return _join(real, real.like(0))

    def store(self, word: str, real_only: bool = False) -> None:
        value = self.parts.shuffle([0]) if real_only else self.parts
        self.code.do(f"store {value}, ptr {self.code.let(f'inttoptr i64 {word} to ptr')}, align 4")

    def _each(self, first: int, second: int) -> Lanes:
        """Two parts of each element, where 0 is the real one and 1 the imaginary one."""
        starts = range(0, self.parts.count, 2)
        return self.parts.shuffle([k + j for k in starts for j in (first, second)])

    def __add__(self, other: ComplexVector) -> ComplexVector:
        return _fast("fadd", self.parts, other.parts)

    def __sub__(self, other: ComplexVector) -> ComplexVector:
        return _fast("fsub", self.parts, other.parts)

    def __neg__(self) -> ComplexVector:
        return ComplexVector(-self.parts)

    def __mul__(self, other: ComplexVector) -> ComplexVector:
        """Quickest where the left factor stays the same through a loop."""
        # (a + bi)(x + yi) has the parts (a, a)·(x, y) + (-b, b)·(y, x).
        imag = self._each(1, 1)
        signed = _interleave(-imag, imag)
        real = _fast("fmul", self._each(0, 0), other.parts)
        return real + _fast("fmul", signed, other._each(1, 0))

    def conj(self) -> ComplexVector:
        return ComplexVector(_interleave(self.parts, -self.parts))

    def scaled(self, factor: ComplexVector) -> ComplexVector:
        """Times the real part of another."""
        return _fast("fmul", self.parts, factor._each(0, 0))

    def signed(self, word: str) -> ComplexVector:
        """Negated if the word is odd."""
        odd = Lanes(self.code, INT64, 1, word) & 1
        sign = odd.equals(0).choose(Lanes.of(self.code, 1, self.parts.dtype), -1)
        return ComplexVector(self.parts * sign.spread(self.parts.count))

    def _as(self, dtype: DType) -> Lanes:
        grows = dtype.itemsize - self.parts.dtype.itemsize
        return self.parts.cast("fpext" if grows > 0 else "fptrunc", dtype) if grows else self.parts

    def splat(self, dtype: DType, count: int) -> ComplexVector:
        return ComplexVector(self._as(dtype).shuffle([0, 1] * count))

    def to_double(self) -> ComplexVector:
        return ComplexVector(self._as(FLOAT64))

    def sum(self) -> ComplexVector:
        """Of a vector's elements, as a number."""
        parts = self._as(FLOAT64)
        while (count := parts.count) > 2:
            parts = parts.shuffle(range(count // 2)) + parts.shuffle(range(count // 2, count))
        return ComplexVector(parts)

    def cis(self) -> ComplexVector:
        """`exp(i·x)` of a number's real part."""
        angle = self.parts.shuffle([0])
        return _join(vector_math.call("cos", angle), vector_math.call("sin", angle))

    def imag(self) -> ComplexVector:
        return ComplexVector(self.parts.shuffle([1, 2], self.parts.like(0)))

    def exceeds(self, bound: ComplexVector) -> str:
        """A word: whether a part of a number is NaN, or larger in size than the bound."""
        sizes, limit = self.parts.intrinsic("fabs"), bound.parts.shuffle([0])
        small = (sizes.shuffle([0]) <= limit) & (sizes.shuffle([1]) <= limit)
        return (~small).cast("zext", INT64).ref


def _join(real: Lanes, imag: Lanes) -> ComplexVector:
    return ComplexVector(_interleave(real.spread(2), imag.spread(2)))


def _interleave(even: Lanes, odd: Lanes) -> Lanes:
    """The even lanes of one vector and the odd lanes of another."""
    return even.shuffle([k + even.count * (k % 2) for k in range(even.count)], odd)


def _fast(instruction: str, a: Lanes, b: Lanes) -> ComplexVector:
    """The flags let LLVM fuse multiplies with adds."""
    return ComplexVector(a.binary(f"{instruction} contract reassoc nsz", b))
