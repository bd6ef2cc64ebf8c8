"""The code of a host op, and the table that tells the runtime library how to make the call."""

from __future__ import annotations

from functools import partial
from types import TracebackType

import numpy as np

from qiln import ir, ops
from qiln.ir import BOOL, COMPLEX128, FLOAT64, INT64, UINT64, Location, Node, Operand, Var
from qiln.native.abi import Array, HostCall
from qiln.native.cpu.frame import CONTEXT, Frame, slots, value_spec
from qiln.native.cpu.scope import Scope
from qiln.native.llvm import ufunc_formulas

_NUMBERS = {BOOL: bool, INT64: int, UINT64: None, FLOAT64: float, COMPLEX128: complex}
"""The dtypes that Python's numbers are made from, and the class that can be read back as each."""
_WIDEST = {dtype.kind: dtype for dtype in _NUMBERS}


def _spec(operand: Operand, form: str, kind: type | None = None) -> list[int]:
    dtype = np.dtype(operand.dtype.name)  # NumPy's own instance, which is never freed.
    return value_spec(operand, form, dtype=id(dtype), kind=id(kind) if kind else 0)


def _result_spec(value: Var) -> list[int]:
    if not value.shape and value.dtype in _NUMBERS:
        return _spec(value, "python", _NUMBERS[value.dtype])
    return _spec(value, ir.plain_form(value))


def _with_line(location: Location, traceback: TracebackType | None) -> TracebackType | None:
    """The traceback from the user's line on, without qiln's own frames in between."""
    while traceback and ir.is_own_frame(traceback.tb_frame):
        traceback = traceback.tb_next
    if location == ir.NOWHERE or (line := location.traceback()) is None:
        return traceback
    line.tb_next = traceback
    return line


def host(frame: Frame, scope: Scope, node: Node, op: ops.Host) -> None:
    code, pinned, values = frame.code, frame.unit.pinned, op.values(node)
    operands, specs = list[Operand](), list[int]()
    for operand, form in zip(node.operands, op.operand_forms(node), strict=True):
        if form == "python":
            # The runtime makes Python's numbers from the widest dtype of each kind.
            dtype = _WIDEST[operand.dtype.kind]
            wide = ufunc_formulas.convert(scope.number(operand), dtype)
            operand = scope.new_var(ir.Type(dtype), wide)
        operands.append(operand)
        specs += _spec(operand, form)

    call = HostCall.pack(
        function=pinned.object(op.function),
        operands=pinned.words(specs),
        operand_count=len(operands),
        values=pinned.words(word for value in values for word in _result_spec(value)),
        value_count=len(values),
        conform=pinned.object(partial(op.conform, values)),
        add_line=pinned.object(partial(_with_line, node.location)),
    )
    table = frame.link(pinned.words(call))

    # The runtime fills in the results' records, which follow the operands'.
    starts = slots([*operands, *values])[len(operands) :]
    frame.records(scope, operands)
    frame.scratch("%record", 0, starts[-1])
    frame.stop_unless(code.call("i64", "qiln.host", CONTEXT, table, "%record"))
    for value, start in zip(values, starts, strict=False):
        record = code.offset("%record", start)
        for k, size in enumerate(value.shape):
            assert isinstance(size.atom, Var)
            scope.load(size.atom, frame.field(record, Array.shape, k))
        if value.shape:
            frame.bind_record(scope, value, record)
        else:
            scope.load(value, frame.field(record, Array.shape))
