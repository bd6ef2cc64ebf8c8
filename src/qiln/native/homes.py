"""The code of `load` and `store`, which reach into an ndarray object without the GIL.

Python may have changed the object since it was last seen, so each access tests it first.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np

from qiln import ops
from qiln.ir import (
    BOOL,
    INDEX,
    INT64,
    ZERO,
    DType,
    Node,
    Shape,
    Size,
    Var,
    axis,
    compose,
    linear_offset,
)
from qiln.native import lanes
from qiln.native.calls import records
from qiln.native.frame import CONTEXT, Frame
from qiln.native.lanes import Lanes
from qiln.native.runtime.objects import ALIGNED, C_ORDER, WRITEABLE
from qiln.native.scope import Array, Scope


def _open(frame: Frame, scope: Scope, node: Node, op: ops.Access, dtype: DType, rank: int) -> str:
    """The address of the ndarray, once its dtype, rank and layout have passed."""
    code, flags = frame.code, ALIGNED if op.strided else ALIGNED | C_ORDER
    box, descriptor = scope.lanes(node.operands[0]), frame.link(id(np.dtype(dtype.name)))
    numbers = ("i64", str(rank)), ("i64", str(flags))
    home = code.call("ptr", "qiln.home_in", box.typed, ("ptr", descriptor), *numbers)
    frame.fail_if(scope, code.let(f"icmp eq ptr {home}, null"), node, ops.HOME_CHANGED, (), ())
    return home


def _per_axis(frame: Frame, home: str, field: str, rank: int) -> list[Lanes]:
    code, first = frame.code, frame.pointer(home, field)
    return [lanes.load(code, INT64, code.offset(first, 8 * k)).parts[0] for k in range(rank)]


def _strides(frame: Frame, scope: Scope, home: str, rank: int) -> Shape:
    atoms = [Var(INDEX) for _ in range(rank)]
    for atom, stride in zip(atoms, _per_axis(frame, home, "np_strides", rank), strict=True):
        scope.bind(atom, stride)
    return tuple(map(Size.of, atoms))


def _any(frame: Frame, conditions: Sequence[Lanes]) -> Lanes:
    return reduce(operator.or_, conditions, Lanes.of(frame.code, False, BOOL))


def load(frame: Frame, scope: Scope, node: Node, op: ops.Load) -> None:
    result, rank = node.result, len(node.result.shape)
    home = _open(frame, scope, node, op, result.dtype, rank)
    data = frame.pointer(home, "np_data")
    if not rank:
        scope.bind(result, lanes.load(frame.code, result.dtype, data))
        return
    pairs = zip(_per_axis(frame, home, "np_shape", rank), result.shape, strict=True)
    differs = _any(frame, [length.differs(scope.size(size)) for length, size in pairs])
    frame.fail_if(scope, differs.ref, node, ops.HOME_CHANGED, (), ())
    if op.strided:
        scope.bind(result, Array("%context", data, _strides(frame, scope, home, rank)))
    else:
        frame.bind_dense(scope, result, "%context", data)


def _check_window(frame: Frame, scope: Scope, node: Node, home: str) -> None:
    """The front end has checked the index against the shape that the home had then."""
    window, outside = node.operands[1].shape, []
    lengths = _per_axis(frame, home, "np_shape", len(node.sizes))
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


def store(frame: Frame, scope: Scope, node: Node, op: ops.Store) -> None:
    code, value, rank = frame.code, node.operands[1], len(node.sizes)
    home = _open(frame, scope, node, op, value.dtype, rank)
    flags = lanes.load(code, np.dtype(np.int32), frame.field(home, "np_flags")).parts[0]
    frame.fail_if(scope, (flags & WRITEABLE).equals(0).ref, node, ops.READ_ONLY, (), ())
    _check_window(frame, scope, node, home)

    offset = linear_offset(node.sizes, _strides(frame, scope, home, rank))
    (start,) = compose([offset], [ZERO] * len(value.shape))
    pointer = code.offset(frame.pointer(home, "np_data"), scope.size(start).ref)
    if not value.shape:
        lanes.store(scope.number(value), pointer)
        return
    window = Var(value.type)
    strides = tuple(offset.coefficient(axis(k)) for k in range(len(value.shape)))
    scope.bind(window, Array("%context", pointer, strides))
    pointers = (("ptr", record) for record in records(frame, scope, [window, value]))
    frame.need_memory(scope, node, value, code.call("ptr", "qiln.store_array", CONTEXT, *pointers))
