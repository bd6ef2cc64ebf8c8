"""The innermost steps of a real matrix product, built once for each dtype and vector width.

    pack(panel, right, i64 row_step, i64 column_step, i64 depth, i64 columns)

copies so many columns of the right matrix together, as rows of two registers.

    multiply(product, i64 step, left, i64 row_step, i64 column_step, panel, i64 depth, i64 rows,
             i64 columns, i64 adds)

then keeps a tile of the product in registers while the panel passes by. Steps are in bytes.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from qiln.ir import DType
from qiln.native.llvm import lanes
from qiln.native.llvm.lanes import Lanes, word
from qiln.native.llvm.llvm_text import Code, Module

PREFIX = "qiln.tiles."
ROWS = 6
"""The rows of a tile. At two registers each, they leave four of sixteen for the factors."""


def symbol(name: str, dtype: DType, count: int) -> str:
    return f"{PREFIX}{name}.{dtype.name}.{count}"


def _words(code: Code, names: str) -> list[Lanes]:
    return [word(code, f"%{name}") for name in names.split()]


def _pack(code: Code, dtype: DType, count: int) -> str:
    row_step, column_step, depth, columns = _words(code, "row_step column_step depth columns")
    # Past the last column, that one is repeated.
    taken = lanes.positions(code, count).intrinsic("smin", (columns - 1).spread(count))
    offsets, labels = taken * column_step.spread(count), (code.label(), code.label())
    code.fork((columns.equals(count) & column_step.equals(dtype.itemsize)).ref, *labels)

    def copy(is_dense: bool, k: Lanes) -> None:
        at = code.offset("%right", (k * row_step).ref)
        row = lanes.load(code, dtype, at, count) if is_dense else lanes.gather(dtype, at, offsets)
        lanes.store(row, code.offset("%panel", (k * (count * dtype.itemsize)).ref))

    for label, is_dense in zip(labels, (True, False), strict=True):
        code.start(label)
        lanes.for_range(depth.like(0), depth, 1, partial(copy, is_dense))
        code.do("ret void")
    return "ptr %panel, ptr %right, i64 %row_step, i64 %column_step, i64 %depth, i64 %columns"


def _multiply(code: Code, dtype: DType, count: int) -> str:
    step, row_step, column_step = _words(code, "step row_step column_step")
    depth, rows, columns, adds = _words(code, "depth rows columns adds")
    # Past the last row, that one is computed again.
    numbers = [(rows - 1).intrinsic("smin", k) for k in range(ROWS)]
    lefts = [code.offset("%left", (number * row_step).ref) for number in numbers]
    zero = Lanes.of(code, 0, dtype, count)

    def places() -> list[str]:
        return [code.offset("%product", (number * step).ref) for number in numbers]

    def mask() -> tuple[str, str]:
        return (lanes.positions(code, count) < columns.spread(count)).typed

    def add(k: Lanes, *totals: Lanes) -> list[Lanes]:
        at = code.offset("%panel", (k * (count * dtype.itemsize)).ref)
        (row,), along, sums = lanes.load(code, dtype, at, count).parts, (k * column_step).ref, []
        for left, total in zip(lefts, totals, strict=True):
            (factor,) = lanes.load(code, dtype, code.offset(left, along)).parts
            sums.append(factor.spread(count).intrinsic("fmuladd", row, total))
        return sums

    # Each panel is summed from zero. Running on from the last one's totals, the rounding errors
    # of a long axis would grow with its whole length.
    _, *sums = lanes.for_range(depth.like(0), depth, 1, add, *[zero] * ROWS)
    with code.when(adds.differs(0).ref) as blocks:
        load = f"llvm.masked.load.{zero.suffix}.p0"
        old = [code.call(zero.type, load, place, mask(), zero.typed) for place in places()]
        added = [total + zero.held_in(ref) for total, ref in zip(sums, old, strict=True)]
    totals = [a.merge(b, blocks) for a, b in zip(sums, added, strict=True)]
    with code.rarely((columns < count).ref, rejoin=False):
        store = f"llvm.masked.store.{zero.suffix}.p0"
        for total, place in zip(totals, places(), strict=True):
            code.call("void", store, total.typed, place, mask())
        code.do("ret void")
    for total, place in zip(totals, places(), strict=True):
        lanes.store(total, place)
    code.do("ret void")
    return (
        "ptr %product, i64 %step, ptr %left, i64 %row_step, i64 %column_step, ptr %panel, "
        "i64 %depth, i64 %rows, i64 %columns, i64 %adds"
    )


def library(wanted: str) -> str:
    """The module that defines a `symbol`."""
    name, dtype, count = wanted.removeprefix(PREFIX).split(".")
    code = Code(Module())
    params = {"pack": _pack, "multiply": _multiply}[name](code, np.dtype(dtype), int(count))
    code.define("void", wanted, params)
    return str(code.module)
