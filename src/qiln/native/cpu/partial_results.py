"""Reductions that are cut into chunks for the threads, in kernels and in threaded loops alike.

Each chunk leaves its partial result in a slot of its own, and the caller combines the slots in
order. The chunks depend only on the sizes, so the result is the same for any number of threads.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from qiln import ops
from qiln.analysis import FOLLOWER, LAST, Reduction
from qiln.ir import Operand, is_inexact
from qiln.native.abi import MAX_CHUNKS
from qiln.native.llvm import Code, Lanes, Module, Number, lanes, ufunc_formulas, word

SLOT = 16
"""The bytes that any scalar fits in."""
PARTIALS_BYTES = SLOT * MAX_CHUNKS
"""The slots of one reduction."""
_COUNTS_TWICE = ("add", "multiply", "bitwise_xor")
"""In these reductions only the first run of iterations may start from the initial value."""
Totals = Mapping[int, Number]
"""A loop's scalar carries, by position."""


def neutral(code: Code, kind: str, like: Operand) -> Number:
    # Adding 0.0 would change a -0.0.
    is_sum = kind == "add" and is_inexact(like)
    value = ops.negative_zero(like.dtype) if is_sum else ops.identity(kind, like.dtype)
    return lanes.literal(code, value.value, value.dtype)


def start_of(how: Reduction, carry: Operand, earlier: Number) -> Number:
    """What a run of iterations starts from, if its total will join an `earlier` one."""
    return neutral(earlier.parts[0].code, how.kind, carry) if how.kind in _COUNTS_TWICE else earlier


def combined(reductions: Mapping[int, Reduction], a: Totals, b: Totals) -> dict[int, Number]:
    """The totals of a run of iterations `a` and the run `b` that follows it. No sum is checked."""
    found = {}
    for k in a:
        how = reductions[k]
        if how.kind == LAST:
            found[k] = b[k]
        elif how.kind == how.ufunc != FOLLOWER:
            found[k] = ufunc_formulas.ufunc(how.kind, a[k], b[k])
        else:
            # It repeats the loop's own comparison, so that ties and NaNs go as there.
            best = k if how.leader is None else how.leader
            wins = ufunc_formulas.ufunc(reductions[best].kind, b[best], a[best])
            found[k] = ufunc_formulas.select(wins.parts[0], b[k], a[k])
    return found


def slot_of(code: Code, partials: str, chunk: str) -> str:
    return code.offset(partials, code.let(f"mul i64 {chunk}, {SLOT}"))


def define_sweep(module: Module, kind: str, array: Operand, clears: bool) -> str:
    """A function that makes the elements of a private array neutral, or adds them to another's."""
    dtype, params = array.dtype, "ptr %target, ptr %source, i64 %count"
    name = f"{'clear' if clears else 'merge'}.{kind}.{dtype.name}"
    if name not in module.definitions:
        code, width = Code(module), min(64 // dtype.itemsize, 16)

        def step(count: int, position: Lanes) -> None:
            offset = (position * dtype.itemsize).ref
            target, source = (code.offset(each, offset) for each in ("%target", "%source"))
            if clears:
                value = lanes.spread(neutral(code, kind, array), count)
            else:
                pair = (lanes.load(code, dtype, each, count) for each in (target, source))
                value = ufunc_formulas.ufunc(kind, *pair)
            lanes.store(value, target)

        end = word(code, "%count")
        (rest,) = lanes.for_range(end.like(0), end - (width - 1), width, partial(step, width))
        lanes.for_range(rest, end, 1, partial(step, 1))
        code.do("ret void")
        code.define("void", name, params)
    return name
