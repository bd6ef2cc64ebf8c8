"""Masks, which say for each lane of a vector whether it takes part.

A mask has integers of all ones or all zeros, as wide as the numbers that it selects. LLVM would
pack a vector of booleans into bytes wherever it crosses the edge of a block, and then unpack it
again. Only the sign of each integer is ever read.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np

from qiln.ir import BOOL, FLOAT64, INT64, DType
from qiln.native.llvm import lanes, ufunc_formulas
from qiln.native.llvm.lanes import Lanes, Number


def from_flags(flags: Lanes, dtype: DType, count: int) -> Lanes:
    if flags.constant is not None:
        return Lanes.of(flags.code, -int(flags.constant), dtype, count)
    return flags.cast("sext", dtype).spread(count)


def any_set(mask: Lanes, register_bytes: int) -> Lanes:
    one_register = lanes.folded(mask, operator.or_, register_bytes // mask.dtype.itemsize)
    return Lanes(mask.code, BOOL, 1, (one_register < 0).any())


def bits_of(mask: Lanes) -> Lanes:
    """A word with a bit for each lane."""
    code, packed = mask.code, f"i{mask.count}"
    ref = code.let(f"bitcast {mask < 0} to {packed}")
    return lanes.word(code, code.let(f"zext {packed} {ref} to i64"))


def last_bit(bits: Lanes) -> Lanes:
    """Only the highest bit of a word that is not 0."""
    zeros = bits.code.call("i64", "llvm.ctlz.i64", bits.typed, ("i1", "false"))
    return bits.like(1) << (bits.held_in(zeros) ^ 63)


def on_stack(vector: Number, dtype: DType) -> Callable[[Lanes], str]:
    """Store a vector, and give the function from a lane's number to the lane's address."""
    code, count = vector.parts[0].code, vector.parts[0].count
    memory = code.reserve(count * dtype.itemsize, align=32)
    lanes.store(vector, memory)
    return lambda lane: code.offset(memory, (lane * dtype.itemsize).ref)


def each_lane(bits: Lanes, body: Callable[[Lanes], None]) -> None:
    """A loop over the numbers of the bits that are set, from the lowest."""

    def step(rest: Lanes) -> Sequence[Lanes]:
        body(rest.held_in(rest.code.call("i64", "llvm.cttz.i64", rest.typed, ("i1", "true"))))
        return [rest & (rest - 1)]

    lanes.while_loop([bits], lambda rest: rest.differs(0), step)


def masked_load(dtype: DType, pointer: str, mask: Lanes) -> Lanes:
    """Neighbouring real numbers. A lane that the mask leaves out touches no memory, and is 0."""
    zeros = Lanes.of(mask.code, 0, dtype, mask.count)
    arguments = pointer, ("i32", str(dtype.itemsize)), (mask < 0).typed, zeros.typed
    name = f"llvm.masked.load.{zeros.suffix}.p0"
    return zeros.held_in(mask.code.call(zeros.type, name, *arguments))


def _spaced(pointer: str, step: Lanes, count: int) -> list[str]:
    """Each address follows from the last, so that a loop need not keep them all in registers."""
    pointers = [pointer]
    for _ in range(count - 1):
        pointers.append(step.code.offset(pointers[-1], step.ref))
    return pointers


def strided_load(dtype: DType, pointer: str, step: Lanes, count: int) -> Number:
    code = step.code
    vectors = [Lanes(code, lanes.part_dtype(dtype), count, "poison")] * lanes.part_count(dtype)
    for lane, place in enumerate(_spaced(pointer, step, count)):
        pairs = zip(vectors, lanes.load(code, dtype, place).parts, strict=True)
        vectors = [v.let(f"insertelement {v}, {part}, i32 {lane}") for v, part in pairs]
    return lanes.join(vectors)


def strided_store(vector: Number, pointer: str, step: Lanes) -> None:
    for lane, place in enumerate(_spaced(pointer, step, vector.parts[0].count)):
        lanes.store(lanes.join([part.shuffle([lane]) for part in vector.parts]), place)


def beyond(x: Lanes, limit: int) -> Lanes:
    """Negative in the lanes whose magnitude is greater than the limit."""
    return (x.like(limit) - x) | (x + limit)


def checked(name: str, a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    """A sum, a difference or a product of int64s, and a mask of the lanes where it may overflow."""
    if name == "add" and b.constant is not None:
        total = a + b
        return total, ~a & total if b.constant > 0 else a & ~total
    if name == "add":
        total = a + b
        return total, (a ^ total) & (b ^ total)
    if name == "subtract":
        total = a - b
        return total, (a ^ b) & (a ^ total)
    # No instruction has the upper half of a product, so the factors must be small enough.
    for known, other in (a, b), (b, a):
        if known.constant is not None:
            return a * b, beyond(other, 2**62 // max(abs(int(known.constant)), 1))
    return a * b, beyond(a, 2**31) | beyond(b, 2**31)


def converted(x: Lanes, dtype: DType, register_bytes: int) -> Lanes:
    """Between int64 and float64, AVX2 converts a lane at a time. Small numbers have a shortcut."""
    if dtype == INT64:
        is_large = ~(abs(x) < 2.0**31).cast("sext", INT64)
        quick = x.cast("fptosi", np.dtype(np.int32)).cast("sext", INT64)
    else:
        # An integer that is added to the bits of this float adds the same to its value.
        is_large = beyond(x, 2**51 - 1)
        quick = (x + 0x4338 * 2**48).cast("bitcast", FLOAT64) - 1.5 * 2**52
    with x.code.rarely(any_set(is_large, register_bytes).ref) as blocks:
        exact = ufunc_formulas.convert(x, dtype).parts[0]
    return quick.merge(exact, blocks)


def as_dtype(mask: Lanes, dtype: DType) -> Lanes:
    """The mask with integers of another width, in which only the signs are to be trusted."""
    return mask if mask.dtype == dtype else (mask < 0).cast("sext", dtype)
