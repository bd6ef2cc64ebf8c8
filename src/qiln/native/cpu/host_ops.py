"""The code of a host op, and the table that tells the runtime library how to make the call."""

from __future__ import annotations

import ctypes
from functools import partial
from types import TracebackType

import numpy as np

from qiln import ops
from qiln.ir import (
    BOOL,
    COMPLEX128,
    FLOAT64,
    INT64,
    NOWHERE,
    UINT64,
    Location,
    Node,
    Operand,
    Type,
    Var,
    is_own_frame,
    plain_form,
)
from qiln.native.abi import Array, Form, HostCall, ValueSpec, words
from qiln.native.cpu.frame import CONTEXT, Frame, slots
from qiln.native.cpu.library_calls import records
from qiln.native.cpu.scope import Scope
from qiln.native.llvm import lanes, ufunc_formulas

_FORMS = {"array": Form.ARRAY, "scalar": Form.NUMPY_SCALAR, "object": Form.OBJECT}
_NUMBERS: dict[np.dtype, tuple[Form, type | None]] = {
    BOOL: (Form.BOOL, bool),
    INT64: (Form.INT, int),
    UINT64: (Form.UNSIGNED, None),
    FLOAT64: (Form.FLOAT, float),
    COMPLEX128: (Form.COMPLEX, complex),
}
"""The dtypes that Python's numbers are made from, and the class that can be read back as each."""
_WIDEST = {"b": BOOL, "i": INT64, "u": UINT64, "f": FLOAT64, "c": COMPLEX128}


def _port(operand: Operand, form: Form, kind: type | None = None) -> list[int]:
    dtype = np.dtype(operand.dtype.name)  # NumPy's own instance, which is never freed.
    return ValueSpec.pack(
        form=form,
        rank=len(operand.shape),
        itemsize=dtype.itemsize,
        dtype=id(dtype),
        kind=id(kind) if kind else 0,
    )


def _value_port(value: Var) -> list[int]:
    if not value.shape and value.dtype in _NUMBERS:
        return _port(value, *_NUMBERS[value.dtype])
    return _port(value, _FORMS[plain_form(value)])


def _with_line(location: Location, traceback: TracebackType | None) -> TracebackType | None:
    """The traceback from the user's line on, without qiln's own frames in between."""
    while traceback and is_own_frame(traceback.tb_frame):
        traceback = traceback.tb_next
    if location == NOWHERE or (line := location.traceback()) is None:
        return traceback
    line.tb_next = traceback
    return line


def host(frame: Frame, scope: Scope, node: Node, op: ops.Host) -> None:
    code, values = frame.code, op.values(node)
    operands, operand_ports = list[Operand](), list[int]()
    for operand, form in zip(node.operands, op.operand_forms(node), strict=True):
        if form == "python":
            wide = Var(Type(_WIDEST[operand.dtype.kind]))
            scope.bind(wide, ufunc_formulas.convert(scope.number(operand), wide.dtype))
            operands.append(wide)
            operand_ports += _port(wide, _NUMBERS[wide.dtype][0])
        else:
            operands.append(operand)
            operand_ports += _port(operand, _FORMS[form])

    ports = words(operand_ports), words(word for value in values for word in _value_port(value))
    helpers = partial(op.conform, values), partial(_with_line, node.location)
    call = words(
        HostCall.pack(
            function=id(op.function),
            operands=ctypes.addressof(ports[0]),
            operand_count=len(operands),
            values=ctypes.addressof(ports[1]),
            value_count=len(values),
            conform=id(helpers[0]),
            add_line=id(helpers[1]),
        )
    )
    table = frame.link(ctypes.addressof(call), (call, ports, helpers, op))

    starts = slots([*operands, *values])[len(operands) :]
    records(frame, scope, operands)
    frame.scratch("%record", 0, starts[-1])
    frame.stop_unless(code.call("i64", "qiln.host", CONTEXT, ("ptr", table), ("ptr", "%record")))
    for value, start in zip(values, starts, strict=False):
        record = code.offset("%record", start)
        for k, size in enumerate(value.shape):
            assert isinstance(size.atom, Var)
            scope.bind(size.atom, lanes.load(code, INT64, frame.field(record, Array.shape, k)))
        if value.shape:
            frame.bind_record(scope, value, record)
        else:
            scope.bind(value, lanes.load(code, value.dtype, frame.field(record, Array.shape)))
