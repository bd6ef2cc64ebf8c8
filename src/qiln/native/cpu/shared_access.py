"""The code of `load` and `store`, which reach into an ndarray object without the GIL.

Python may have changed the object since it was last seen, so each access tests it first.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from qiln import analysis, ir, ops
from qiln.ir import BOOL, INT64, DType, Node, Operand, Type, Var
from qiln.native.abi import ALIGNED, C_ORDER, WRITEABLE, Header, NdArray
from qiln.native.cpu.frame import CONTEXT, Frame
from qiln.native.cpu.scope import ArrayRef, Scope
from qiln.native.llvm import Lanes, lanes, word

_MAX_WINDOWS = 16
"""A kernel with more reads of shared memory has its whole arrays tested for overlap instead."""


def _descriptor(frame: Frame, dtype: DType) -> str:
    return frame.link(id(np.dtype(dtype.name)))  # NumPy's own instance, which is never freed.


def _flags(is_strided: bool) -> int:
    return ALIGNED if is_strided else ALIGNED | C_ORDER


def _open(frame: Frame, scope: Scope, node: Node, op: ops.Access, dtype: DType, rank: int) -> str:
    """The address of the ndarray, once its dtype, rank and layout have passed."""
    code, box, descriptor = frame.code, scope.lanes(node.operands[0]), _descriptor(frame, dtype)
    ndarray = code.call("ptr", "qiln.ndarray_in", box.typed, descriptor, rank, _flags(op.strided))
    frame.fail_if(scope, code.let(f"icmp eq ptr {ndarray}, null"), node, ops.SHARED_ARRAY_CHANGED)
    return ndarray


def _per_axis(frame: Frame, ndarray: str, field: object, rank: int) -> list[Lanes]:
    code, first = frame.code, frame.pointer(ndarray, field)
    return [lanes.load(code, INT64, code.offset(first, 8 * k)).parts[0] for k in range(rank)]


def _strided(frame: Frame, scope: Scope, ndarray: str, data: str, rank: int) -> ArrayRef:
    strides = _per_axis(frame, ndarray, NdArray.strides, rank)
    return ArrayRef(CONTEXT, data, scope.new_sizes(stride.ref for stride in strides))


def _any(frame: Frame, conditions: Sequence[Lanes]) -> Lanes:
    return reduce(operator.or_, conditions, Lanes.of(frame.code, False, BOOL))


def load(frame: Frame, scope: Scope, node: Node, op: ops.Access) -> None:
    result, rank = node.result, len(node.result.shape)
    ndarray = _open(frame, scope, node, op, result.dtype, rank)
    data = frame.pointer(ndarray, NdArray.data)
    if not rank:
        scope.load(result, data)
        return
    pairs = zip(_per_axis(frame, ndarray, NdArray.shape, rank), result.shape, strict=True)
    differs = _any(frame, [length.differs(scope.size(size)) for length, size in pairs])
    frame.fail_if(scope, differs.ref, node, ops.SHARED_ARRAY_CHANGED)
    if op.strided:
        scope.bind(result, _strided(frame, scope, ndarray, data, rank))
    else:
        scope.bind_dense(result, CONTEXT, data)


def probe(frame: Frame, scope: Scope, node: Node, op: ops.Probe) -> None:
    code, (fits, *sizes) = frame.code, node.results
    flags = _flags(op.strided) | (WRITEABLE if op.writes else 0)
    # The routine reads the boxes from the scratch area, and writes the shape over them.
    for k, box in enumerate(node.operands):
        lanes.store(scope.lanes(box), frame.scratch("%arguments", 8 * k, 8))
    places = [frame.scratch("%arguments", 8 * k, 8) for k in range(len(sizes))]
    wanted = _descriptor(frame, op.dtype), len(node.operands), len(sizes), flags
    scope.bind(fits, word(code, code.call("i64", "qiln.probe", "%arguments", *wanted)).differs(0))
    for size, place in zip(sizes, places, strict=True):
        scope.load(size, place)


def _check_window(frame: Frame, scope: Scope, node: Node, ndarray: str) -> None:
    """The front end has checked the index, but only against the shape that the array had then."""
    window, outside = node.operands[1].shape, []
    lengths = _per_axis(frame, ndarray, NdArray.shape, len(node.sizes))
    for size, length in zip(node.sizes, lengths, strict=True):
        ends = dict.fromkeys(analysis.window_bounds(size, window))
        outside += [scope.size(end).is_outside(length) for end in ends]
    is_empty = _any(frame, [scope.size(n).equals(0) for n in window])
    frame.fail_if(scope, (_any(frame, outside) & ~is_empty).ref, node, ops.SHARED_ARRAY_CHANGED)


def _open_window(frame: Frame, scope: Scope, node: Node) -> ArrayRef:
    """The memory that a store writes, once all of its tests have passed."""
    assert isinstance(node.op, ops.Store)
    value, rank = node.operands[1], len(node.sizes)
    ndarray = _open(frame, scope, node, node.op, value.dtype, rank)
    flags = lanes.load(frame.code, np.dtype(np.int32), frame.field(ndarray, NdArray.flags)).parts[0]
    frame.fail_if(scope, (flags & WRITEABLE).equals(0).ref, node, ops.READ_ONLY)
    _check_window(frame, scope, node, ndarray)
    whole = _strided(frame, scope, ndarray, frame.pointer(ndarray, NdArray.data), rank)
    return scope.view(whole, node.sizes, len(value.shape))


def store(frame: Frame, scope: Scope, node: Node) -> None:
    value, window = node.operands[1], _open_window(frame, scope, node)
    if not value.shape:
        lanes.store(scope.number(value), window.data)
        return
    pair = frame.records(scope, [scope.new_var(value.type, window), value])
    frame.call_for_memory(scope, node, value, "qiln.store_array", CONTEXT, *pair)


def _conflicts(frame: Frame, scope: Scope, kernel: Node, target: Var) -> Iterator[Lanes]:
    """For each of a kernel's reads of shared memory, whether writing the target may change it."""
    body, code = kernel.body, frame.code
    reads = [n for n in body.nodes if not frame.unit.loaded.isdisjoint(n.operands)]
    tested: dict[Operand, bool] = {}
    for read in reads:
        (source,), index = read.operands, analysis.as_window(read.sizes, body.params)
        is_regular = ir.is_affine(index) and read.uses & body.defines <= {*body.params}
        if is_regular and len(reads) <= _MAX_WINDOWS:
            # Such a read is a window of the target's shape, which may even be the target itself.
            window = scope.view(scope.array(source), index, len(target.shape))
            tested[scope.new_var(Type(source.dtype, target.shape), window)] = True
        else:
            tested[source] = False
    for array, is_elementwise in tested.items():
        pair = frame.records(scope, [target, array])
        yield word(code, code.call("i64", "qiln.clobbers", *pair, is_elementwise)).differs(0)


def place_for_store(frame: Frame, scope: Scope, kernel: Node, store: Node) -> Operand | None:
    """Give memory to a kernel's new array, which only the store after it reads.

    Usually that is the store's own window, and the store then finds nothing left to copy. The
    result is staged in a buffer if, at run time, the window overlaps the kernel's reads or has
    other strides than the kernel is written for.
    """
    assert isinstance(kernel.op, ops.Kernel) and isinstance(store.op, ops.Store)
    code, value = frame.code, store.operands[1]
    outputs = kernel.op.each_output(kernel)
    result = next((o.result for o in outputs if o.result is value and o.kind == ops.NEW), None)
    if result is None:
        return None
    window = _open_window(frame, scope, store)
    dense = ir.dense_strides(result.shape, result.dtype.itemsize)
    # Whole rows probably follow one another, and a kernel that knows so needs only one loop.
    inner = ir.identity_index(len(dense))[1:]
    is_flat = store.op.strided or not inner or store.sizes[-len(inner) :] == inner
    fixed = range(len(dense)) if is_flat else [len(dense) - 1]
    obstacles = [scope.size(window.strides[k] - dense[k]).differs(0) for k in fixed]
    obstacles += _conflicts(frame, scope, kernel, scope.new_var(result.type, window))
    is_staged = _any(frame, obstacles)

    # The buffer is empty unless the result is staged, so the code needs no branch.
    size = is_staged.choose(scope.saturated_product(result.dtype.itemsize, result.shape), 0)
    buffer = frame.call_for_memory(scope, kernel, result, "qiln.allocate", CONTEXT, size.typed)
    block = frame.pointer(buffer, Header.block)
    data = code.let(f"select {is_staged}, ptr {block}, ptr {window.data}")
    strides = dense
    if not is_flat:
        pairs = zip(dense[:-1], window.strides, strict=False)
        refs = [is_staged.choose(*map(scope.size, pair)).ref for pair in pairs]
        strides = scope.run_time_strides(result, refs)
    scope.bind(result, ArrayRef(buffer, data, strides))
    return result
