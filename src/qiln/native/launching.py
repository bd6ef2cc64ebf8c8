"""The call of a kernel: its results' memory, its arguments, and the joining of its chunks."""

from __future__ import annotations

from qiln import ops
from qiln.ir import Node, Operand, product
from qiln.native import arithmetic, lanes
from qiln.native.engine import Effort
from qiln.native.frame import Frame
from qiln.native.kernels import PARAMS, SLOT, KernelCode, define_combine, total_dtype
from qiln.native.runtime.threads import CHUNK_WORK, MAX_CHUNKS
from qiln.native.schedule import Schedule
from qiln.native.scope import Scope

_FEW = 8
"""Fewer elements than this are not worth good code."""


def _define(frame: Frame, schedule: Schedule, is_slight: bool) -> tuple[str, KernelCode]:
    unit = frame.unit
    kernel = KernelCode(unit.modules[Effort.QUICK if is_slight else Effort.AS_WRITTEN], schedule)
    text = kernel.code.text() + " " * is_slight
    name = unit.kernel_names.setdefault(text, f"kernel.{len(unit.kernel_names)}")
    kernel.code.define("i64", name, PARAMS)
    return name, kernel


def kernel(frame: Frame, scope: Scope, node: Node, op: ops.Kernel) -> None:
    code, partials = frame.code, dict[Operand, str]()
    for output in op.each_output(node):
        if output.target is not None:
            scope.bind(output.result, scope.array(output.target))
        elif output.result.shape:
            frame.allocate(scope, node, output.result)
        else:
            size = SLOT * MAX_CHUNKS
            partials[output.result] = frame.scratch("%partials", size * len(partials), size)

    schedule = Schedule(node, lambda array: scope.array(array).strides, frame.unit.vector_bytes)
    is_slight = frame.effort == Effort.QUICK and (product(op.domain(node)).constant or _FEW) < _FEW
    name, kernel = _define(frame, schedule, is_slight)
    for k, operand in enumerate(kernel.arguments):
        slot = frame.scratch("%arguments", SLOT * k, SLOT)
        if operand.shape or operand in partials:
            code.do(f"store ptr {partials.get(operand) or scope.array(operand).data}, ptr {slot}")
        else:
            lanes.store(scope.number(operand), slot)

    extent = scope.size(schedule.extents[schedule.split]).typed
    work = frame.saturated_product(scope, schedule.cost, op.domain(node))
    arguments, zero, chunks = ("ptr", "%arguments"), ("i64", "0"), "1"
    if work.constant is not None and work.constant < CHUNK_WORK:
        code.call("i64", name, arguments, zero, extent, zero, zero)
    else:
        function = "ptr", code.function("i64", name, ["ptr", *["i64"] * 4])
        chunks = code.call("i64", "qiln.launch", function, arguments, extent, work.typed)
        frame.stop_unless(chunks)
    frame.unit.kernels[node] = schedule.lanes, chunks != "1"
    for output in schedule.reductions:
        if place := partials.get(output.result):
            dtype = total_dtype(output)
            if chunks != "1":
                with code.rarely(code.let(f"icmp sgt i64 {chunks}, 1")):
                    combine = define_combine(frame.unit.modules[Effort.QUICK], output.kind, dtype)
                    code.call("void", combine, ("ptr", place), ("i64", chunks))
            total = lanes.load(code, dtype, place)
            scope.bind(output.result, arithmetic.convert(total, output.result.dtype))
