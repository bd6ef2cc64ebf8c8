"""The code of `load` and `store`, which reach into an ndarray object without the GIL.

Python may have changed the object since it was last seen, so each access tests it first.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from qiln import ops
from qiln.ir import (
    BOOL,
    INDEX,
    INT64,
    ZERO,
    Atom,
    DType,
    Node,
    Operand,
    Shape,
    Size,
    Type,
    Var,
    axis,
    compose,
    dense_strides,
    identity_index,
    is_affine,
    linear_offset,
)
from qiln.native.abi import ALIGNED, C_ORDER, WRITEABLE, Header, NdArray
from qiln.native.cpu.frame import CONTEXT, Frame
from qiln.native.cpu.library_calls import records
from qiln.native.cpu.scope import ArrayRef, Scope
from qiln.native.llvm import Lanes, lanes

_MAX_WINDOWS = 16
"""A kernel with more reads of shared memory has its whole arrays tested for overlap instead."""


def _descriptor(frame: Frame, dtype: DType) -> str:
    return frame.link(id(np.dtype(dtype.name)))  # NumPy's own instance, which is never freed.


def _open(frame: Frame, scope: Scope, node: Node, op: ops.Access, dtype: DType, rank: int) -> str:
    """The address of the ndarray, once its dtype, rank and layout have passed."""
    code, flags = frame.code, ALIGNED if op.strided else ALIGNED | C_ORDER
    box, descriptor = scope.lanes(node.operands[0]), _descriptor(frame, dtype)
    numbers = ("i64", str(rank)), ("i64", str(flags))
    home = code.call("ptr", "qiln.ndarray_in", box.typed, ("ptr", descriptor), *numbers)
    frame.fail_if(scope, code.let(f"icmp eq ptr {home}, null"), node, ops.HOME_CHANGED, (), ())
    return home


def _per_axis(frame: Frame, home: str, field: object, rank: int) -> list[Lanes]:
    code, first = frame.code, frame.pointer(home, field)
    return [lanes.load(code, INT64, code.offset(first, 8 * k)).parts[0] for k in range(rank)]


def _strides(frame: Frame, scope: Scope, home: str, rank: int) -> Shape:
    atoms = [Var(INDEX) for _ in range(rank)]
    for atom, stride in zip(atoms, _per_axis(frame, home, NdArray.strides, rank), strict=True):
        scope.bind(atom, stride)
    return tuple(map(Size.of, atoms))


def _any(frame: Frame, conditions: Sequence[Lanes]) -> Lanes:
    return reduce(operator.or_, conditions, Lanes.of(frame.code, False, BOOL))


def load(frame: Frame, scope: Scope, node: Node, op: ops.Access) -> None:
    result, rank = node.result, len(node.result.shape)
    home = _open(frame, scope, node, op, result.dtype, rank)
    data = frame.pointer(home, NdArray.data)
    if not rank:
        scope.bind(result, lanes.load(frame.code, result.dtype, data))
        return
    pairs = zip(_per_axis(frame, home, NdArray.shape, rank), result.shape, strict=True)
    differs = _any(frame, [length.differs(scope.size(size)) for length, size in pairs])
    frame.fail_if(scope, differs.ref, node, ops.HOME_CHANGED, (), ())
    if op.strided:
        scope.bind(result, ArrayRef("%context", data, _strides(frame, scope, home, rank)))
    else:
        frame.bind_dense(scope, result, "%context", data)


def probe(frame: Frame, scope: Scope, node: Node, op: ops.Probe) -> None:
    code, (fits, *sizes) = frame.code, node.results
    flags = ALIGNED | C_ORDER * (not op.strided) | WRITEABLE * op.writes
    # The shape takes the place of the boxes.
    for k, home in enumerate(node.operands):
        lanes.store(scope.lanes(home), frame.scratch("%arguments", 8 * k, 8))
    places = [frame.scratch("%arguments", 8 * k, 8) for k in range(len(sizes))]
    pointers = "%arguments", _descriptor(frame, op.dtype)
    numbers = (("i64", str(number)) for number in (len(node.operands), len(sizes), flags))
    verdict = code.call("i64", "qiln.probe", *(("ptr", p) for p in pointers), *numbers)
    scope.bind(fits, Lanes(code, INT64, 1, verdict).differs(0))
    for size, place in zip(sizes, places, strict=True):
        scope.bind(size, lanes.load(code, INT64, place))


def borrow(frame: Frame, scope: Scope, node: Node, op: ops.Borrow) -> None:
    """As for an argument that is written, a header with no block stands for the caller's memory."""
    load(frame, scope, node, op)
    header = frame.code.reserve(Header.SIZE)
    frame.code.do(f"store i64 1, ptr {frame.field(header, Header.references)}")
    frame.code.do(f"store i64 0, ptr {frame.field(header, Header.block)}")
    scope.bind(node.result, scope.array(node.result)._replace(buffer=header))


def _check_window(frame: Frame, scope: Scope, node: Node, home: str) -> None:
    """The front end has checked the index against the shape that the home had then."""
    window, outside = node.operands[1].shape, []
    lengths = _per_axis(frame, home, NdArray.shape, len(node.sizes))
    for size, length in zip(node.sizes, lengths, strict=True):
        spans = [size.coefficient(axis(k)) * (n - 1) for k, n in enumerate(window)]
        (first,) = compose([size], [ZERO] * len(window))
        low = first - sum(((-span).clamped() for span in spans), ZERO)
        high = first + sum((span.clamped() for span in spans), ZERO)
        # One unsigned compare catches a negative index too.
        outside += [
            scope.size(e).compare("", "uge", "", length) for e in dict.fromkeys([low, high])
        ]
    is_empty = _any(frame, [scope.size(n).equals(0) for n in window])
    frame.fail_if(scope, (_any(frame, outside) & ~is_empty).ref, node, ops.HOME_CHANGED, (), ())


def _window_of(array: ArrayRef, scope: Scope, index: Shape, rank: int) -> ArrayRef:
    offset = linear_offset(index, array.strides)
    (start,) = compose([offset], [ZERO] * rank)
    data = scope.code.offset(array.data, scope.size(start).ref)
    return ArrayRef("%context", data, tuple(offset.coefficient(axis(k)) for k in range(rank)))


def _open_window(frame: Frame, scope: Scope, node: Node) -> ArrayRef:
    """The memory that a store writes, once all of its tests have passed."""
    assert isinstance(node.op, ops.Store)
    value, rank = node.operands[1], len(node.sizes)
    home = _open(frame, scope, node, node.op, value.dtype, rank)
    flags = lanes.load(frame.code, np.dtype(np.int32), frame.field(home, NdArray.flags)).parts[0]
    frame.fail_if(scope, (flags & WRITEABLE).equals(0).ref, node, ops.READ_ONLY, (), ())
    _check_window(frame, scope, node, home)
    whole = ArrayRef(
        "%context", frame.pointer(home, NdArray.data), _strides(frame, scope, home, rank)
    )
    return _window_of(whole, scope, node.sizes, len(value.shape))


def _named(scope: Scope, type: Type, array: ArrayRef) -> Var:
    scope.bind(var := Var(type), array)
    return var


def store(frame: Frame, scope: Scope, node: Node) -> None:
    value, window = node.operands[1], _open_window(frame, scope, node)
    if not value.shape:
        lanes.store(scope.number(value), window.data)
        return
    pair = records(frame, scope, [_named(scope, value.type, window), value])
    worked = frame.code.call("ptr", "qiln.store_array", CONTEXT, *(("ptr", r) for r in pair))
    frame.need_memory(scope, node, value, worked)


def _disturbances(frame: Frame, scope: Scope, kernel: Node, target: Var) -> Iterator[Lanes]:
    """For each of a kernel's reads of shared memory, whether writing the target may change it."""
    (body,), code = kernel.regions, frame.code
    as_axes: dict[Atom, Size] = {p: Size.of(axis(k)) for k, p in enumerate(body.params)}
    reads = [n for n in body.nodes if not frame.unit.loaded.isdisjoint(n.operands)]
    tested: dict[Operand, bool] = {}
    for read in reads:
        (source,), index = read.operands, tuple(size.substitute(as_axes) for size in read.sizes)
        is_regular = is_affine(index) and read.uses & body.defines <= {*body.params}
        if is_regular and len(reads) <= _MAX_WINDOWS:
            window = _window_of(scope.array(source), scope, index, len(target.shape))
            tested[_named(scope, Type(source.dtype, target.shape), window)] = True
        else:
            tested[source] = False
    for array, is_in_step in tested.items():
        pair = (("ptr", record) for record in records(frame, scope, [target, array]))
        verdict = code.call("i64", "qiln.clobbers", *pair, ("i64", str(int(is_in_step))))
        yield Lanes(code, INT64, 1, verdict).differs(0)


def place_for_store(frame: Frame, scope: Scope, kernel: Node, store: Node) -> Operand | None:
    """Give memory to a kernel's new array, which only the store after it reads.

    That is the store's own window, unless it turns out to disturb the kernel's reads or to have
    other strides than the kernel is written for. The store then finds nothing left to copy.
    """
    assert isinstance(kernel.op, ops.Kernel) and isinstance(store.op, ops.Store)
    code, value = frame.code, store.operands[1]
    outputs = kernel.op.each_output(kernel)
    result = next((o.result for o in outputs if o.result is value and o.kind == ops.NEW), None)
    if result is None:
        return None
    window, dense = (
        _open_window(frame, scope, store),
        dense_strides(result.shape, result.dtype.itemsize),
    )
    # Whole rows probably follow one another, and a kernel that knows so needs only one loop.
    inner = identity_index(len(dense))[1:]
    is_flat = store.op.strided or not inner or store.sizes[-len(inner) :] == inner
    fixed = range(len(dense)) if is_flat else [len(dense) - 1]
    obstacles = [scope.size(window.strides[k] - dense[k]).differs(0) for k in fixed]
    obstacles += _disturbances(frame, scope, kernel, _named(scope, result.type, window))
    is_staged = _any(frame, obstacles)

    size = is_staged.choose(frame.saturated_product(scope, result.dtype.itemsize, result.shape), 0)
    buffer = code.call("ptr", "qiln.allocate", CONTEXT, size.typed)
    frame.need_memory(scope, kernel, result, buffer)
    block = frame.pointer(buffer, Header.block)
    data = code.let(f"select {is_staged}, ptr {block}, ptr {window.data}")
    strides = dense
    if not is_flat:
        pairs = zip(dense[:-1], window.strides, strict=False)
        refs = [is_staged.choose(*map(scope.size, pair)).ref for pair in pairs]
        strides = frame.run_time_strides(scope, result, refs)
    scope.bind(result, ArrayRef(buffer, data, strides))
    return result
