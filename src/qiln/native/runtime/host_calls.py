"""Calls out to Python, for a `host` op. The call takes the GIL."""

from __future__ import annotations

from qiln.native.abi import Array, Form, HostCall, NdArray, PyObject, ValueSpec, Word
from qiln.native.language import NULL, address, c, int32, stack
from qiln.native.runtime.boxes import empty_dead_boxes, new_box
from qiln.native.runtime.boxing import describe, is_array_of, scalar_object
from qiln.native.runtime.buffers import bytes_of, clone, copy_elements, next_array
from qiln.native.runtime.contexts import Context

MAY_BORROW_SLOT = -(1 << 63)
"""`PY_VECTORCALL_ARGUMENTS_OFFSET`: a bound method may put its `self` before the arguments."""
TAKEN, UNUSUAL = 1, 2
"""What `take_value` gives, unless it gives 0 with an exception set."""


def host(context: Context, call: HostCall, record: Array) -> Word:
    """The records of the operands come first, then those of the values. Tells whether it worked."""
    lock = int32(c.PyGILState_Ensure())
    # The word before the arguments is the slot that the callee may borrow.
    arguments, count = stack(call.operand_count + 1) + 8, 0
    while count < call.operand_count:
        arguments[count] = argument(call.operands[count], record)
        if not arguments[count]:
            break
        count, record = count + 1, next_array(record)
    # Python would have dropped these objects by now, and the callee may notice.
    if context.dead and count == call.operand_count:
        empty_dead_boxes(context)
    given: PyObject = NULL
    if count == call.operand_count:
        given = c.PyObject_Vectorcall(call.function, arguments, count | MAY_BORROW_SLOT, 0)
    for k in range(count):
        c.Py_DecRef(arguments[k])
    worked = given and (not call.value_count or take_values(context, call, given, record))
    c.Py_DecRef(given)
    if not worked:
        add_frame(call)
    c.PyGILState_Release(lock)
    return worked


def argument(spec: ValueSpec, record: Array) -> Word:
    """A new reference, or 0 with an exception set. An array is a copy."""
    if not record.rank:
        record.data = record.shape
    if spec.form != Form.ARRAY:
        return scalar_object(spec, record)
    c.Py_IncRef(spec.dtype)
    array: NdArray = c.PyArray_NewFromDescr(
        c.PyArray_Type, spec.dtype, record.rank, record.shape, 0, 0, 0, 0
    )
    if array and bytes_of(record):
        copy_elements(array.data, array.strides, record, 0)
    return array


def take_values(context: Context, call: HostCall, given: PyObject, record: Array) -> Word:
    """Fill in the values' records. At the first unusual item, `conform` converts them all."""
    is_sequence = given.type == c.PyTuple_Type or given.type == c.PyList_Type
    is_usual = is_sequence and c.PyObject_Size(given) == call.value_count
    items = c.PySequence_Tuple(given) if is_usual else c.PyObject_CallOneArg(call.conform, given)
    k, outcome = 0, TAKEN
    while items and outcome and k < call.value_count:
        outcome = take_value(context, call.values[k], c.PyTuple_GetItem(items, k), record)
        if outcome == UNUSUAL:
            old, items = items, c.PyObject_CallOneArg(call.conform, items)
            c.Py_DecRef(old)
        else:
            k, record = k + 1, next_array(record)
    c.Py_DecRef(items)
    return items and outcome


def take_value(context: Context, spec: ValueSpec, item: NdArray, record: Array) -> Word:
    """The spec's `kind` is the class of Python number with exactly its dtype, if there is one."""
    record.rank, record.itemsize = spec.rank, spec.itemsize
    if spec.form == Form.OBJECT:
        record.shape[0] = new_box(context, item)
        return TAKEN if record.shape[0] else c.PyErr_NoMemory()
    is_python = item.type == spec.kind
    if is_python and (spec.form == Form.INT or spec.form == Form.BOOL):
        overflow = 0
        record.shape[0] = c.PyLong_AsLongLongAndOverflow(item, address(overflow))
        return UNUSUAL if overflow else TAKEN
    if is_python or (not record.rank and item.type == spec.dtype.scalar_type):
        c.memcpy(record.shape, item.payload, record.itemsize)
        return TAKEN
    if not is_array_of(item, spec.dtype, record.rank):
        return UNUSUAL
    if not record.rank:
        c.memcpy(record.shape, item.data, record.itemsize)
        return TAKEN
    describe(record, item)
    return TAKEN if clone(context, record) else c.PyErr_NoMemory()


def add_frame(call: HostCall) -> None:
    """Put the user's line in the traceback of the exception that is set, if that can be done."""
    kind, error, traceback = 0, 0, PyObject(0)
    c.PyErr_Fetch(address(kind), address(error), address(traceback))
    c.PyErr_NormalizeException(address(kind), address(error), address(traceback))
    shorter = traceback if traceback else c._Py_NoneStruct
    longer: PyObject = c.PyObject_CallOneArg(call.add_line, shorter)
    if longer and longer.type == c.PyTraceBack_Type:
        longer, traceback = traceback, longer
    c.Py_DecRef(longer)
    c.PyErr_Restore(kind, error, traceback)
