"""Reductions that are cut into chunks for the threads, in kernels and in threaded loops alike.

Each chunk leaves its partial result in a slot of its own, and the caller combines the slots in
order. The chunks depend only on the sizes, so the result is the same for any number of threads.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from qiln.ir import DType
from qiln.native.abi import MAX_CHUNKS
from qiln.native.llvm import Code, Lanes, Module, Number, lanes, ufunc_formulas, word

SLOT = 16
"""The bytes that any scalar fits in."""
PARTIALS_BYTES = SLOT * MAX_CHUNKS
"""The slots of one reduction."""


def slot_of(code: Code, partials: str, chunk: str) -> str:
    return code.offset(partials, code.let(f"mul i64 {chunk}, {SLOT}"))


def combine_slots(
    dtype: DType, partials: str, chunks: Lanes, combine: Callable[..., Number]
) -> Number:
    """Fold the partial results of one or more chunks, from the first to the last."""
    code = chunks.code

    def step(chunk: Lanes, total: Number) -> list[Number]:
        return [combine(total, lanes.load(code, dtype, slot_of(code, partials, chunk.ref)))]

    first = lanes.load(code, dtype, partials)
    total: Number = lanes.for_range(chunks.like(1), chunks, 1, step, first)[1]
    return total


def define_combiner(module: Module, ufunc: str, dtype: DType) -> str:
    """A function that leaves the total in the first slot. All kernels of a program share it."""
    name = f"combine.{ufunc}.{dtype.name}"
    if name not in module.definitions:
        code, combine = Code(module), partial(ufunc_formulas.ufunc, ufunc)
        lanes.store(combine_slots(dtype, "%partials", word(code, "%count"), combine), "%partials")
        code.do("ret void")
        code.define("void", name, "ptr %partials, i64 %count")
    return name
