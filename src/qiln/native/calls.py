"""The ops that leave a program's own code: for BLAS, for NumPy's routines, and for Python."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import BOOL, INT64, ONE, ZERO, Node, Operand, Type, Var, product
from qiln.native import lanes, numpy_routines, tiles
from qiln.native.frame import CONTEXT, Frame, slots
from qiln.native.lanes import Lanes
from qiln.native.records import ARRAY_WORDS, array_words
from qiln.native.scope import Scope
from qiln.native.simulator import library as simulator


def _records(frame: Frame, scope: Scope, operands: Sequence[Operand]) -> list[str]:
    pairs = zip(operands, slots(operands), strict=False)
    return [frame.temporary_record(scope, operand, start) for operand, start in pairs]


def matmul(frame: Frame, scope: Scope, node: Node) -> None:
    frame.allocate(scope, node, node.result)
    code, dtype, stacks = frame.code, node.result.dtype, []
    for operand in node.operands:
        array, missing = scope.array(operand), 3 - len(operand.shape)
        stacks.append(Var(Type(dtype, (ONE,) * missing + operand.shape)))
        scope.bind(stacks[-1], array._replace(strides=(ZERO,) * missing + array.strides))
    pointers = [frame.link(numpy_routines.blas(dtype)), *_records(frame, scope, stacks)]
    pointers.append(scope.array(node.result).data)
    is_tiled = dtype.kind == "f" and ONE not in node.result.shape[-2:]
    count = 2 * frame.unit.vector_bytes // dtype.itemsize * is_tiled
    pointers += [
        code.symbol(tiles.symbol(n, dtype, count)) if count else "null"
        for n in ("multiply", "pack")
    ]
    arguments = CONTEXT, *(("ptr", p) for p in pointers), ("i64", str(count))
    worked = code.call("ptr", "qiln.matmul", *arguments)
    frame.need_memory(scope, node, node.result, worked)


def ufunc_loop(frame: Frame, scope: Scope, node: Node, op: ops.UfuncLoop) -> None:
    operands, (*results, failed) = list(node.operands), node.results
    if op.overwrites:
        frame.copy(scope, node, results[0], "qiln.clone_on_threads")
        operands[0] = results.pop(0)
    for result in results:
        frame.allocate(scope, node, result)
    for k, size in enumerate(node.sizes):
        lanes.store(scope.size(size), frame.scratch("%arguments", 8 * k, 8))
    arrays = [*operands, *results]
    loop, first = frame.link(numpy_routines.ufunc_loop(op)), _records(frame, scope, arrays)[0]
    arguments = ("ptr", loop), ("ptr", first), ("i64", str(len(arrays))), ("ptr", "%arguments")
    signalled = frame.code.call("i64", "qiln.ufunc_loop", *arguments)
    scope.bind(failed, Lanes(frame.code, INT64, 1, signalled).cast("trunc", BOOL))


def sort(frame: Frame, scope: Scope, node: Node, op: ops.Sort) -> None:
    (source,), positions = node.operands, "null"
    values = Var(source.type) if op.indirect else node.result
    if op.indirect:
        frame.allocate(scope, node, node.result)
        positions = scope.array(node.result).data
    frame.copy(scope, node, values, "qiln.clone_on_threads")
    pointers = frame.link(numpy_routines.sort(op, source.dtype)), *_records(frame, scope, [values])
    worked = frame.code.call("ptr", "qiln.sort", *(("ptr", p) for p in (*pointers, positions)))
    frame.need_memory(scope, node, node.result, worked)
    if op.indirect:
        frame.release(scope, values)


def draw(frame: Frame, scope: Scope, node: Node, op: ops.Draw) -> None:
    code, (*words, values) = frame.code, node.results
    places = [frame.scratch("%arguments", 8 * k, 8) for k in range(ops.GENERATOR_WORDS + 3)]
    for operand, place in zip(node.operands, places, strict=False):
        lanes.store(scope.number(operand), place)
    if values.shape:
        frame.allocate(scope, node, values)
    out = scope.array(values).data if values.shape else places[-1]
    pointers = frame.link(numpy_routines.sampler(op.method)), places[0], out
    numbers = scope.size(product(values.shape)).typed, ("i64", str(int(op.method == "integers")))
    code.call("void", "qiln.draw", *(("ptr", p) for p in pointers), *numbers)
    for word, place in zip(words, places, strict=False):
        scope.bind(word, lanes.load(code, word.dtype, place))
    if not values.shape:
        scope.bind(values, lanes.load(code, values.dtype, out))


def routine(frame: Frame, scope: Scope, node: Node, op: ops.Routine) -> None:
    for k, result in enumerate(node.results):
        if k < op.in_place:
            scope.bind(result, scope.array(node.operands[k]))
        else:
            frame.allocate(scope, node, result)
    state = next(v for v in (*node.results, *node.operands) if v.dtype.kind == "c")
    first = _records(frame, scope, [*node.operands, *node.results])[0]
    worked = frame.code.call("ptr", simulator.symbol(state.dtype, op.symbol), ("ptr", first))
    frame.need_memory(scope, node, state, worked)


def host(frame: Frame, scope: Scope, node: Node, op: ops.Host) -> None:
    code, values = frame.code, op.values(node)
    starts = slots([*node.operands, *values])[len(node.operands) :]
    _records(frame, scope, node.operands)
    first = frame.scratch("%record", starts[0], starts[-1] - starts[0])
    function = partial(_run_host, node)
    pointers = frame.link(id(function), function), "%record", first
    arguments = *(("ptr", p) for p in pointers), ("i64", str(len(values)))
    frame.stop_unless(code.call("i64", "qiln.host", CONTEXT, *arguments))
    for value, start in zip(values, starts, strict=False):
        record = code.offset("%record", start)
        for k, size in enumerate(value.shape):
            assert isinstance(size.atom, Var)
            scope.bind(size.atom, lanes.load(code, INT64, frame.field(record, "shape", k)))
        if value.shape:
            frame.bind_record(scope, value, record)
        else:
            scope.bind(value, lanes.load(code, value.dtype, frame.field(record, "shape")))


def _record(address: int, operand: Operand) -> Any:
    return (ctypes.c_int64 * array_words(len(operand.shape))).from_address(address)


def _read(record: Any, operand: Operand) -> Any:
    """A copy, since Python may keep it."""
    rank = len(operand.shape)
    if not rank:
        return np.frombuffer(record, operand.dtype, 1, 8 * ARRAY_WORDS)[0]
    shape, strides = tuple(record[ARRAY_WORDS:-rank]), tuple(record[-rank:])
    if 0 in shape:
        return np.empty(shape, operand.dtype)
    interface = {"shape": shape, "strides": strides, "typestr": operand.dtype.str, "version": 3}
    return np.array(SimpleNamespace(__array_interface__=interface | {"data": (record[1], True)}))


def _run_host(node: Node, address: int) -> list[np.ndarray] | BaseException:
    """Gives the arrays that the records of the results now point to, or else what to raise."""
    assert isinstance(node.op, ops.Host)
    both = [*node.operands, *node.op.values(node)]
    records = [_record(address + start, o) for o, start in zip(both, slots(both), strict=False)]
    try:
        results = list(map(np.asarray, node.op.function(*map(_read, records, node.operands))))
    except BaseException as error:
        return error.with_traceback(node.location.traceback())
    for record, array in zip(records[len(node.operands) :], results, strict=True):
        record[1:ARRAY_WORDS] = array.ctypes.data, array.ndim, array.itemsize
        if array.ndim:
            record[ARRAY_WORDS:] = *array.shape, *array.strides
        else:
            ctypes.memmove(
                ctypes.addressof(record) + 8 * ARRAY_WORDS, array.tobytes(), array.itemsize
            )
    return results
