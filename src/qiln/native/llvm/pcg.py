"""One step of the generator PCG64 as inline code, for loops that draw one number at a time.

The words are those of `ops.GENERATOR_WORDS`. `abi/numpy_routines.py` tests that NumPy makes its
floats and bounded integers from the stream as these formulas do.
"""

from __future__ import annotations

from collections.abc import Sequence

from qiln import ops
from qiln.ir import FLOAT64
from qiln.native.llvm.lanes import Lanes

_LOW_HALF = 2**32 - 1


def _step(words: Sequence[Lanes]) -> tuple[list[Lanes], Lanes]:
    """The two halves of the next state, and 64 random bits."""
    let = words[0].code.let

    def joined(low: Lanes, high: Lanes) -> str:
        wide = [let(f"zext {half} to i128") for half in (low, high)]
        return let(f"or i128 {wide[0]}, {let(f'shl i128 {wide[1]}, 64')}")

    product = let(f"mul i128 {joined(*words[:2])}, {ops.PCG_MULTIPLIER}")
    state = let(f"add i128 {product}, {joined(*words[2:4])}")
    halves = state, let(f"lshr i128 {state}, 64")
    low, high = (words[0].let(f"trunc i128 {half} to i64") for half in halves)
    mixed = low ^ high
    return [low, high], mixed.intrinsic("fshr", mixed, high >> 58)


def uniform(words: Sequence[Lanes]) -> list[Lanes]:
    """The next words, and then a float in [0, 1)."""
    state, bits = _step(words)
    return [*state, *words[2:], (bits >> 11).cast("sitofp", FLOAT64) * 2.0**-53]


def bounded(words: Sequence[Lanes], least: Lanes, span: Lanes) -> tuple[list[Lanes], Lanes]:
    """The next words and an integer by Lemire's method, and whether those may be wrong.

    They may where the method could reject the draw, or takes other than 32 bits for this span.
    """
    state, bits = _step(words)
    has_spare, spare = words[4].differs(0), words[5]
    state = [has_spare.choose(old, new) for old, new in zip(words, state, strict=False)]
    scaled = has_spare.choose(spare, bits & _LOW_HALF) * (span + 1)
    kept = [has_spare.choose(0, spare.like(1)), has_spare.choose(spare, bits >> 32)]
    is_doubtful = ((scaled & _LOW_HALF) <= span) | span.equals(0)
    return [*state, *words[2:4], *kept, least + (scaled >> 32)], is_doubtful
