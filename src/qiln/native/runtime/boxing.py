"""Between Python's objects and the records of a program's parameters and results."""

from __future__ import annotations

from qiln.ir import Layout
from qiln.native.abi import ANY_SIZE, NOT_ONE, SAME_SIZE, Form, Word, address, c, int32, state
from qiln.native.runtime.boxes import IMMORTAL, object_in, release_box
from qiln.native.runtime.buffers import bytes_of, release, strides_of, unlink, unshare

C_ORDER, FORTRAN_ORDER, OWNS_DATA, ALIGNED, WRITEABLE = 0x1, 0x2, 0x4, 0x100, 0x400
BIG_ENDIAN = ord(">")


def layout_of(array: Word, itemsize: Word) -> Word:
    if array.np_flags & (C_ORDER | FORTRAN_ORDER):
        return Layout.C if array.np_flags & C_ORDER else Layout.FORTRAN
    has_rows, span = array.np_strides[array.np_rank - 1] == itemsize, itemsize
    for k in range(array.np_rank):
        size, stride = (
            array.np_shape[array.np_rank - 1 - k],
            array.np_strides[array.np_rank - 1 - k],
        )
        stride = max(stride, 0 - stride)
        if size > 1 and stride < span:
            return Layout.IRREGULAR_ROWS if has_rows else Layout.IRREGULAR
        span += (size - 1) * stride
    return Layout.ROWS if has_rows else Layout.STRIDED


def is_array(value: Word) -> Word:
    kind = value.ob_type
    return kind == c.PyArray_Type or int32(c.PyType_IsSubtype(kind, c.PyArray_Type))


def is_array_of(value: Word, dtype: Word, rank: Word) -> Word:
    """Whether it is an ndarray of this rank and this native dtype. Needs no GIL."""
    if not is_array(value):
        return 0
    own = value.np_dtype
    same_kind = (own.np_letters ^ dtype.np_letters) & 255 == 0
    is_native = own.np_letters >> 16 & 255 != BIG_ENDIAN
    return (
        value.np_rank == rank and same_kind and is_native and own.np_itemsize == dtype.np_itemsize
    )


def unbox(value: Word, port: Word, inputs: Word) -> Word:
    """Fill in the port's record. Tells whether the object fits the port."""
    record = inputs + port.slot
    if port.form == Form.OBJECT:
        record.shape.references, record.shape.held = IMMORTAL, value
        is_any = port.kind == c.PyBaseObject_Type
        return value != state.missing if is_any else value.ob_type == port.kind
    if value.ob_type != port.kind:
        return 0
    record.rank, record.itemsize, record.data = port.dimensions, port.element_size, value.payload
    if port.form == Form.INT or port.form == Form.BOOL:
        overflow = 0
        record.data = record.shape
        record.shape[0] = c.PyLong_AsLongLongAndOverflow(value, address(overflow))
        return not overflow
    if port.form != Form.ARRAY:
        return 1

    needed = ALIGNED | (WRITEABLE if port.partner else 0)
    if value.np_rank != record.rank or value.np_flags & needed != needed:
        return 0
    if value.np_dtype != port.dtype and not c.PyArray_EquivTypes(value.np_dtype, port.dtype) & 255:
        return 0
    if layout_of(value, record.itemsize) != port.layout:
        return 0
    record.data = value.np_data
    for k in range(record.rank):
        axis = record.rank - 1 - k if port.layout == Layout.FORTRAN else k
        size, wanted = value.np_shape[axis], port.sizes[k]
        record.shape[k] = size
        strides_of(record)[k] = value.np_strides[axis]
        if wanted <= SAME_SIZE:
            wanted = inputs[SAME_SIZE - wanted]
        if size != wanted and wanted != ANY_SIZE and (wanted != NOT_ONE or size == 1):
            return 0
    return 1


def edge(array: Word, upper: Word) -> Word:
    """The lowest address of the array, or the one past its highest."""
    place = array.data + (array.itemsize if upper else 0)
    for k in range(array.rank):
        span = (array.shape[k] - 1) * strides_of(array)[k]
        place += max(span, 0) if upper else min(span, 0)
    return place


def may_overlap(a: Word, b: Word) -> Word:
    return edge(a, 0) < edge(b, 1) and edge(b, 0) < edge(a, 1) and bytes_of(a) and bytes_of(b)


def box(context: Word, port: Word, record: Word) -> Word:
    """A new object, or 0 with an exception set. It consumes the record's reference."""
    if port.form == Form.ARRAY:
        return box_array(context, port, record)
    value = scalar_object(port, record)
    if port.form == Form.OBJECT:
        release_box(context, record.data[0])
    return value


def scalar_object(port: Word, record: Word) -> Word:
    """A new reference to a number or an object, or 0 with an exception set."""
    if port.form == Form.NUMPY_SCALAR:
        return c.PyArray_Scalar(record.data, port.dtype, 0)
    if port.form == Form.BOOL:
        return c.PyBool_FromLong(record.data[0] & 1)
    if port.form == Form.INT:
        return c.PyLong_FromLongLong(record.data[0])
    if port.form == Form.FLOAT:
        return c.PyFloat_FromDouble(record.data[0])
    if port.form == Form.OBJECT:
        c.Py_IncRef(object_in(record.data[0]))
        return object_in(record.data[0])
    if port.form == Form.UNSIGNED:
        return c.PyLong_FromUnsignedLongLong(record.data[0])
    return c.PyComplex_FromDoubles(record.data[0], record.data[1])


def box_array(context: Word, port: Word, record: Word) -> Word:
    """NumPy takes over the buffer if the result is all that is left of it, and else a copy."""
    header = record.buffer
    whole = header.references == 1 and header.block == record.data
    if not whole or header.capacity > 2 * bytes_of(record) + 4096:
        if not unshare(context, record):
            return c.PyErr_NoMemory()
        header = record.buffer
    c.Py_IncRef(port.dtype)
    array = c.PyArray_NewFromDescr(
        c.PyArray_Type, port.dtype, record.rank, record.shape, 0, record.data, WRITEABLE, 0
    )
    if not array:
        release(context, header)
        return 0
    unlink(header)
    c.Py_IncRef(state.handler)
    array.np_handler = state.handler
    array.np_flags |= OWNS_DATA
    return array


def equal(a: Word, b: Word) -> Word:
    """1 or 0, or -1 with an exception set."""
    if a.ob_type != b.ob_type:
        return 0
    if a.ob_type == c.PyFloat_Type:
        return a.payload[0] == b.payload[0]
    return int32(c.PyObject_RichCompareBool(a, b, 2))
