"""The complex numbers of the systems language: one in double precision, or a vector of amplitudes.

The parts stay interleaved, as NumPy holds them, so a product takes one shuffle and two multiplies.
"""

from __future__ import annotations

from typing import Any

from qiln.ir import FLOAT64, INT64, DType
from qiln.native.llvm import Code, Lanes, llvm_type, vector_math


class Wave:
    def __init__(self, parts: Lanes) -> None:
        self.parts, self.code = parts, parts.code

    @staticmethod
    def of(code: Code, value: complex) -> Wave:
        return Wave._join(*(Lanes.of(code, part, FLOAT64) for part in (value.real, value.imag)))

    @staticmethod
    def _join(real: Lanes, imag: Lanes) -> Wave:
        return Wave(real.spread(2).shuffle([0, 3], imag.spread(2)))

    @staticmethod
    def load(code: Code, word: str, dtype: DType, count: int) -> Wave:
        pointer, type = code.let(f"inttoptr i64 {word} to ptr"), llvm_type(dtype, 2 * count)
        return Wave(Lanes(code, dtype, 2 * count, code.let(f"load {type}, ptr {pointer}, align 4")))

    def _each(self, first: int, second: int) -> Lanes:
        return self.parts.shuffle(
            [k + j for k in range(0, self.parts.count, 2) for j in (first, second)]
        )

    def _fused(self, instruction: str, other: Lanes) -> Lanes:
        return self.parts.binary(f"{instruction} contract reassoc nsz", other)

    def __add__(self, other: Wave) -> Wave:
        return Wave(self._fused("fadd", other.parts))

    def __sub__(self, other: Wave) -> Wave:
        return Wave(self._fused("fsub", other.parts))

    def __neg__(self) -> Wave:
        return Wave(-self.parts)

    def __mul__(self, other: Wave) -> Wave:
        """Quickest where the left factor stays the same through a loop."""
        imag, count = self._each(1, 1), self.parts.count
        signed = (-imag).shuffle([k + count * (k % 2) for k in range(count)], imag)
        real = Wave(self._each(0, 0))._fused("fmul", other.parts)
        return Wave(real) + Wave(Wave(signed)._fused("fmul", other._each(1, 0)))

    def conj(self) -> Wave:
        count = self.parts.count
        return Wave(self.parts.shuffle([k + count * (k % 2) for k in range(count)], -self.parts))

    def scaled(self, factor: Wave) -> Wave:
        """Times the real part of another."""
        return Wave(self._fused("fmul", factor._each(0, 0)))

    def signed(self, word: str) -> Wave:
        """Negated if the word is odd."""
        odd = Lanes(self.code, INT64, 1, word) & 1
        sign = odd.equals(0).choose(Lanes.of(self.code, 1, self.parts.dtype), -1)
        return Wave(self.parts * sign.spread(self.parts.count))

    def _as(self, dtype: DType) -> Lanes:
        grows = dtype.itemsize - self.parts.dtype.itemsize
        return self.parts.cast("fpext" if grows > 0 else "fptrunc", dtype) if grows else self.parts

    def spread(self, dtype: DType, count: int) -> Wave:
        return Wave(self._as(dtype).shuffle([0, 1] * count))

    def widened(self) -> Wave:
        return Wave(self._as(FLOAT64))

    def total(self) -> Wave:
        parts = self._as(FLOAT64)
        while (count := parts.count) > 2:
            parts = parts.shuffle(range(count // 2)) + parts.shuffle(range(count // 2, count))
        return Wave(parts)

    def put(self, word: str, real_only: bool = False) -> str:
        value = self.parts.shuffle([0]) if real_only else self.parts
        self.code.do(f"store {value}, ptr {self.code.let(f'inttoptr i64 {word} to ptr')}, align 4")
        return "0"

    def turn(self) -> Wave:
        """`exp(i·x)` of the real part."""
        angle = self.parts.shuffle([0])
        return Wave._join(vector_math.call("cos", angle), vector_math.call("sin", angle))

    def imag(self) -> Wave:
        return Wave(self.parts.shuffle([1, 2], self.parts.like(0)))

    def exceeds(self, bound: Wave) -> str:
        """Whether a part is NaN, or larger in size than the bound."""
        sizes, limit = self.parts.intrinsic("fabs"), bound.parts.shuffle([0])
        small = (sizes.shuffle([0]) <= limit) & (sizes.shuffle([1]) <= limit)
        return (~small).cast("zext", INT64).ref


def primitive(code: Code, name: str, arguments: list[Any], dtype: DType, count: int) -> Any:
    """One of the simulator's primitives. A wave has `count` amplitudes with such parts."""
    first, *others = arguments
    match name:
        case "wave":
            return Wave.load(code, first, dtype, count)
        case "number":
            return Wave.load(code, first, FLOAT64, 1)
        case "real":
            pointer = code.let(f"inttoptr i64 {first} to ptr")
            value = Lanes(code, FLOAT64, 1, code.let(f"load double, ptr {pointer}"))
            return Wave._join(value, value.like(0))
        case "put" | "put_real":
            return others[0].put(first, name == "put_real")
        case "spread":
            return first.spread(dtype, count)
    return getattr(first, name)(*others)


PRIMITIVES = (
    *("wave", "number", "real", "put", "put_real", "spread", "conj", "scaled", "signed"),
    *("widened", "total", "turn", "imag", "exceeds"),
)
