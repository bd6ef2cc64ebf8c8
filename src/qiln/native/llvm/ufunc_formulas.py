"""Every ufunc of the IR on registers, with NumPy's results in the corner cases."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from qiln.ir import BOOL, COMPLEX128, FLOAT64, INT64, UINT64, DType
from qiln.native.llvm import lanes, vector_math
from qiln.native.llvm.lanes import Complex, Lanes, Number, join, part_dtype

_C_NAMES = {"power": "pow", "gamma": "tgamma"} | {
    f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
}


def convert(number: Number, dtype: DType) -> Number:
    if dtype.kind == "c":
        real, *imag = (_convert(part, part_dtype(dtype)) for part in number.parts)
        return Complex(real, imag[0] if imag else real.like(0))
    if dtype == BOOL and isinstance(number, Complex):
        return number.real.differs(0) | number.imag.differs(0)
    return _convert(number.parts[0], dtype)


def _convert(x: Lanes, dtype: DType) -> Lanes:
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return x.differs(0)
    wider = dtype.itemsize > x.dtype.itemsize
    if dtype.kind == "f":
        return x.cast(x.pick("fpext" if wider else "fptrunc", "sitofp", "uitofp"), dtype)
    if x.dtype.kind == "f":
        # Through a signed integer, as C compilers do, so that a negative float wraps around.
        narrow = dtype.itemsize < 4 or dtype == np.int32
        whole = x.cast("fptosi", np.dtype(np.int32) if narrow else INT64)
        if dtype == np.uint64:
            whole = (x >= 2.0**63).choose(x.cast("fptoui", INT64), whole)
        # A float out of range gives poison, which `freeze` turns into some ordinary number.
        return _convert(whole.let(f"freeze {whole}"), dtype)
    if wider or x.dtype == BOOL:
        return x.cast("sext" if x.dtype.kind == "i" else "zext", dtype)
    if dtype.itemsize == x.dtype.itemsize:
        return Lanes(x.code, dtype, x.count, x.ref)
    return x.cast("trunc", dtype)


def select(condition: Lanes, if_true: Number, if_false: Number) -> Number:
    pairs = zip(if_true.parts, if_false.parts, strict=True)
    return join([condition.choose(a, b) for a, b in pairs])


def _extreme(beats: Callable[[Lanes, Lanes], Lanes], a: Lanes, b: Lanes) -> Lanes:
    best = beats(a, b).choose(a, b)
    return a.is_nan().choose(a, best) if a.dtype.kind == "f" else best


def _truncated_division(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    """The quotient and the remainder. A divisor of 0 or -1, which can trap, is replaced by 1."""
    if b.constant is not None and b.constant > 0:
        return a / b, a % b
    by_minus_one = b.equals(-1 if a.dtype.kind == "i" else 0)
    safe = (b.equals(0) | by_minus_one).choose(1, b)
    return b.equals(0).choose(0, by_minus_one.choose(-a, a / safe)), a % safe


def _divmod(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    if a.dtype.kind == "f":
        return _float_divmod(a, b)
    if b.constant is not None and b.constant > 0 and int(b.constant).bit_count() == 1:
        return a >> int(b.constant).bit_length() - 1, a & int(b.constant) - 1
    quotient, rest = _truncated_division(a, b)
    if a.dtype.kind == "u":
        return quotient, rest
    # Python rounds down, so its remainder has the sign of the divisor.
    wrong_side = rest.differs(0) & ((rest ^ b) < 0)
    return wrong_side.choose(quotient - 1, quotient), wrong_side.choose(rest + b, rest)


def _float_divmod(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    """The steps of NumPy's `npy_divmod`, with its signs of zero."""
    rest = a % b
    quotient = (a - rest) / b
    wrong_side = rest.differs(0) & ((b < 0) ^ (rest < 0))
    quotient = wrong_side.choose(quotient - 1, quotient)
    whole = quotient.intrinsic("floor")
    whole = (quotient - whole > 0.5).choose(whole + 1, whole)
    zero, ratio = a.like(0), a / b
    whole = quotient.equals(0).choose(zero.intrinsic("copysign", ratio), whole)
    rest = rest.equals(0).choose(zero.intrinsic("copysign", b), wrong_side.choose(rest + b, rest))
    return b.equals(0).choose(ratio, whole), rest


def _divide(a: Lanes, b: Lanes) -> Lanes:
    """The reciprocal of a power of two is exact, and a product takes less time."""
    if b.constant is not None and 2**-64 < b.constant < 2**64 and math.frexp(b.constant)[0] == 0.5:
        return a * (1 / float(b.constant))
    return a / b


def _fmod(a: Lanes, b: Lanes) -> Lanes:
    return a % b if a.dtype.kind == "f" else _truncated_division(a, b)[1]


def _shift(a: Lanes, b: Lanes, left: bool) -> Lanes:
    # LLVM leaves a shift by the width or more undefined, whereas NumPy shifts every bit out.
    bits = 8 * a.dtype.itemsize
    within = b.is_within(bits)
    amount = within.choose(b, bits - 1)
    shifted = a << amount if left else a >> amount
    return shifted if a.dtype.kind == "i" and not left else within.choose(shifted, 0)


def _repeat(initial: list[Number], step: Callable[..., Sequence[Number]]) -> list[Any]:
    """Apply `step` to scalars until the first of them is zero."""
    return lanes.while_loop(initial, lambda first, *_: first.differs(0), step)


def _gcd(a: Lanes, b: Lanes) -> Lanes:
    divisor: Lanes = _repeat([abs(a), abs(b)], lambda x, y: [y.binary("urem", x), x])[1]
    return divisor


def _integer_power(base: Lanes, exponent: Lanes) -> Lanes:
    def step(rest: Lanes, square: Lanes, total: Lanes) -> list[Lanes]:
        total = (rest & 1).equals(0).choose(total, total * square)
        return [rest.binary("lshr", 1), square * square, total]

    power: Lanes = _repeat([exponent, base, base.like(1)], step)[2]
    return power


def _leading_zeros(x: Lanes) -> Lanes:
    return x.held_in(x.code.call(x.type, f"llvm.ctlz.{x.suffix}", x.typed, ("i1", "false")))


def _long_division(a: Lanes, b: Lanes) -> Lanes:
    """The magnitude of a quotient of integers, rounded only once."""
    sizes = [_convert(abs(x), UINT64) for x in (a, b)]
    shifts = [_leading_zeros(x | 1) for x in sizes]
    top, bottom = ((x << shift) >> 1 for x, shift in zip(sizes, shifts, strict=True))

    def step(_: Lanes, bits: Lanes, rest: Lanes) -> tuple[Lanes, Lanes]:
        fits = rest >= bottom
        return (bits << 1) | _convert(fits, UINT64), fits.choose(rest - bottom, rest) << 1

    # 56 steps give at least two bits more than a float holds. The last is set for any remainder.
    _, bits, rest = lanes.for_range(lanes.word(a.code, "0"), 56, 1, step, top.like(0), top)
    scale = ((shifts[1] - shifts[0] + (1023 - 55)) << 52).cast("bitcast", FLOAT64)
    return _convert(bits | _convert(rest.differs(0), UINT64), FLOAT64) * scale


def _ratio(a: Lanes, b: Lanes) -> Lanes:
    """Python's division of ints, which is that of floats while both convert exactly."""
    quotient = _convert(a, FLOAT64) / _convert(b, FLOAT64)
    large = _convert((a + 2**53) | (b + 2**53), UINT64) >= 2**54
    with a.code.rarely(large.any()) as blocks:
        exact = large.choose(_long_division(a, b).intrinsic("copysign", quotient), quotient)
    return quotient.merge(exact, blocks)


def _complex_multiply(a: Complex, b: Complex) -> Complex:
    return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _complex_divide(a: Complex, b: Complex) -> Number:
    """Smith's method, which scales by the divisor's larger part."""
    flat = abs(b.real) >= abs(b.imag)
    large, small = flat.choose(b.real, b.imag), flat.choose(b.imag, b.real)
    x, y = flat.choose(a.real, a.imag), flat.choose(a.imag, a.real)
    ratio = small / large
    scale = ratio.like(1) / (large + small * ratio)
    imag = flat.choose(y - x * ratio, x * ratio - y)
    by_zero = Complex(a.real / abs(large), a.imag / abs(large))
    is_zero = large.equals(0) & small.equals(0)
    return select(is_zero, by_zero, Complex((x + y * ratio) * scale, imag * scale))


def _complex_order(a: Complex, b: Complex, compare: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
    ordered = ~(a.imag.is_nan() | b.imag.is_nan())
    return a.real.equals(b.real).choose(compare(a.imag, b.imag), compare(a.real, b.real) & ordered)


def _complex_extreme(keeps: Callable[[Lanes, Lanes], Lanes], a: Complex, b: Complex) -> Number:
    return select(a.real.is_nan() | a.imag.is_nan() | _complex_order(a, b, keeps), a, b)


def _complex_library(name: str, *operands: Complex) -> Number:
    """The C library's function. In double precision, both parts travel as two plain floats."""
    like = operands[0].real
    parts = [part.typed for z in operands for part in convert(z, COMPLEX128).parts]
    pair = like.code.call("{double, double}", f"c{_C_NAMES.get(name, name)}", *parts, pure=True)
    halves = (like.let(f"extractvalue {{double, double}} {pair}, {k}", FLOAT64) for k in (0, 1))
    return Complex(*(_convert(half, like.dtype) for half in halves))


def _complex_power(a: Complex, b: Complex) -> Number:
    """As in NumPy, a small integer exponent takes repeated squaring."""
    one = Complex(a.real.like(1), a.real.like(0))
    size = abs(b.real)
    small_integer = b.imag.equals(0) & size.equals(size.intrinsic("floor")) & (size < 100)

    def step(rest: Lanes, started: Lanes, square: Complex, total: Complex) -> list[Number]:
        odd = (rest & 1).differs(0)
        product = select(started, _complex_multiply(total, square), square)
        squared = _complex_multiply(square, square)
        return [rest >> 1, started | odd, squared, select(odd, product, total)]

    count = _convert(small_integer.choose(size, 0), INT64)
    # NumPy starts from one, which turns an infinity into NaN, but for the first three powers.
    from_one = (b.real < 0) | (b.real > 3)
    *_, exact = _repeat([count, from_one, a, one], step)
    result = select(b.real < 0, _complex_divide(one, exact), exact)
    result = select(small_integer, result, _complex_library("power", a, b))
    of_zero = (b.real > 0).choose(0, a.real.like(np.nan))
    is_zero = ~convert(a, BOOL).parts[0] & convert(b, BOOL).parts[0]
    return select(is_zero, Complex(of_zero, of_zero), result)


def _hypot(a: Lanes, b: Lanes) -> Lanes:
    """The plain formula, unless the squares of some lane come near an end of the floats' range."""
    length, info = (a * a + b * b).intrinsic("sqrt"), np.finfo(a.dtype)
    one, far = info.maxexp - 1 << info.nmant, info.maxexp * 5 // 16 << info.nmant
    # The bits of positive floats are in their order, with NaN last. The sign tells of any but 0.
    bits = abs(abs(a) + abs(b)).cast("bitcast", np.dtype(f"i{a.dtype.itemsize}"))
    outside = (bits.like(one + far) - bits) | ((bits - (one - far)) & -bits)
    outside = lanes.folded(outside, operator.or_, 32 // a.dtype.itemsize)
    with a.code.rarely((outside < 0).any()) as blocks:
        scaled = _scaled_hypot(a, b)
    return length.merge(scaled, blocks)


def _scaled_hypot(a: Lanes, b: Lanes) -> Lanes:
    """Scaled by a power of two where the squares would leave the range of floats."""
    a, b, half = abs(a), abs(b), np.finfo(a.dtype).maxexp // 2
    larger, far, step = (a > b).choose(a, b), 2.0 ** (half * 3 // 4), 2.0 ** (half * 3 // 2)
    is_huge, is_tiny = larger > far, larger < 1 / far

    def scale(factor: float) -> Lanes:
        return is_huge.choose(1 / factor, is_tiny.choose(a.like(factor), 1))

    x, y = a * (there := scale(step)), b * there
    length = (x * x + y * y).intrinsic("sqrt") * scale(1 / step)
    return (a.equals(np.inf) | b.equals(np.inf)).choose(np.inf, length)


def _bit_count(x: Lanes) -> Lanes:
    count = abs(x).intrinsic("ctpop")
    return count.cast("trunc" if x.dtype.itemsize > 1 else "bitcast", np.dtype("u1"))


def _intrinsic(name: str) -> Callable[..., Lanes]:
    return lambda x, *others: x.intrinsic(name, *others)


_ORDERS = {
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
_REAL: dict[str, Callable[..., Number]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _divide,
    "negative": operator.neg,
    "absolute": abs,
    "maximum": partial(_extreme, operator.gt),
    "minimum": partial(_extreme, operator.lt),
    "floor_divide": lambda a, b: _divmod(a, b)[0],
    "remainder": lambda a, b: _divmod(a, b)[1],
    "fmod": _fmod,
    "ratio": _ratio,
    "hypot": _hypot,
    "equal": Lanes.equals,
    "not_equal": Lanes.differs,
    **_ORDERS,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_count": _bit_count,
    "invert": operator.invert,
    "left_shift": partial(_shift, left=True),
    "right_shift": partial(_shift, left=False),
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")},
    "complex": Complex,
}
_COMPLEX: dict[str, Callable[..., Number]] = {
    "add": lambda a, b: Complex(a.real + b.real, a.imag + b.imag),
    "subtract": lambda a, b: Complex(a.real - b.real, a.imag - b.imag),
    "multiply": _complex_multiply,
    "divide": _complex_divide,
    "negative": lambda a: Complex(-a.real, -a.imag),
    "maximum": partial(_complex_extreme, operator.ge),
    "minimum": partial(_complex_extreme, operator.le),
    "equal": lambda a, b: a.real.equals(b.real) & a.imag.equals(b.imag),
    "not_equal": lambda a, b: a.real.differs(b.real) | a.imag.differs(b.imag),
    "absolute": lambda a: _hypot(a.real, a.imag),
    "real": lambda a: a.real,
    "imag": lambda a: a.imag,
}


def has_vector_form(name: str, dtype: DType) -> bool:
    if dtype.kind == "c":
        return name in _COMPLEX or name in _ORDERS
    return name in _REAL or name in vector_math.FUNCTIONS


def ufunc(name: str, *operands: Any) -> Number:
    """The operands are numbers of one dtype, and are scalars unless it `has_vector_form`."""
    first = operands[0]
    if isinstance(first, Complex):
        if name in _COMPLEX:
            return _COMPLEX[name](*operands)
        if name in _ORDERS:
            return _complex_order(first, operands[1], _ORDERS[name])
        if name == "power":
            return _complex_power(*operands)
        return _complex_library(name, first)
    if name in _REAL:
        return _REAL[name](*operands)
    if name in vector_math.FUNCTIONS:
        return vector_math.call(name, *operands)
    if first.dtype.kind != "f":
        return _gcd(*operands) if name == "gcd" else _integer_power(*operands)
    x: Lanes = operands[0]
    return x.call(_C_NAMES.get(name, name) + "f" * (x.dtype != FLOAT64), *operands[1:])


def checked(name: str, a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    """The result of a `Checked` op, and whether it overflowed."""
    if name == "left_shift":
        shifted = _shift(a, b, left=True)
        return shifted, _shift(shifted, b, left=False).differs(a)
    if name == "power":

        def step(rest: Lanes, square: Lanes, total: Lanes, overflow: Lanes) -> list[Lanes]:
            total, too_large = checked("multiply", total, (rest & 1).equals(0).choose(1, square))
            square, square_too_large = checked("multiply", square, square)
            # The square's overflow matters only if a higher bit of the exponent will use it.
            overflow = overflow | too_large | (square_too_large & (rest > 1))
            return [rest >> 1, square, total, overflow]

        *_, total, overflow = _repeat([b, a, a.like(1), Lanes.of(a.code, False, BOOL)], step)
        return total, overflow
    pair = a.code.call("{i64, i1}", f"llvm.s{name[:3]}.with.overflow.i64", a.typed, b.typed)
    field = f"extractvalue {{i64, i1}} {pair}"
    return a.let(f"{field}, 0"), a.let(f"{field}, 1", BOOL)
