"""Converts between Python's objects and the records of a program's parameters and results."""

from __future__ import annotations

from qiln.ir import Layout
from qiln.native import abi
from qiln.native.abi import Array, Form, NdArray, PyObject, ValueSpec, Word, state
from qiln.native.language import address, c, int32
from qiln.native.runtime.boxes import object_in, release_box
from qiln.native.runtime.buffers import bytes_of, strides_of, unshare
from qiln.native.runtime.contexts import IMMORTAL, Box, Context, release, unlink

FORTRAN_ORDER, OWNS_DATA = 0x2, 0x4
BIG_ENDIAN = ord(">")


def layout_of(array: NdArray, itemsize: Word) -> Word:
    if array.flags & (abi.C_ORDER | FORTRAN_ORDER):
        return Layout.C if array.flags & abi.C_ORDER else Layout.FORTRAN
    # An array is regular if each axis steps over all that the later ones span.
    has_rows, span = array.strides[array.rank - 1] == itemsize, itemsize
    for k in range(array.rank):
        size, stride = array.shape[array.rank - 1 - k], array.strides[array.rank - 1 - k]
        stride = max(stride, -stride)
        if size > 1 and stride < span:
            return Layout.IRREGULAR_ROWS if has_rows else Layout.IRREGULAR
        span += (size - 1) * stride
    return Layout.ROWS if has_rows else Layout.STRIDED


def is_array(value: PyObject) -> Word:
    kind = value.type
    return kind == c.PyArray_Type or int32(c.PyType_IsSubtype(kind, c.PyArray_Type))


def is_array_of(value: NdArray, dtype: abi.NumpyDtype, rank: Word) -> Word:
    """Whether it is an ndarray of this rank and this native dtype. Needs no GIL."""
    if not is_array(value):
        return 0
    own = value.dtype
    same_kind = (own.letters ^ dtype.letters) & 255 == 0
    is_native = own.letters >> 16 & 255 != BIG_ENDIAN
    return value.rank == rank and same_kind and is_native and own.itemsize == dtype.itemsize


def describe(record: Array, array: NdArray) -> None:
    """Make the record a view of the ndarray."""
    record.data, record.rank = array.data, array.rank
    record.itemsize = array.dtype.itemsize
    c.memcpy(record.shape, array.shape, 8 * record.rank)
    c.memcpy(strides_of(record), array.strides, 8 * record.rank)


def unbox(value: NdArray, spec: ValueSpec, inputs: Word) -> Word:
    """Fill in the spec's record. Tells whether the object, which may be of any class, fits."""
    record = Array(inputs + spec.slot)
    if spec.form == Form.OBJECT:
        # The caller keeps the object alive, so its box needs no reference and never dies.
        own_box = Box(record.shape)
        own_box.references, own_box.held = IMMORTAL, value
        is_any = spec.kind == c.PyBaseObject_Type
        return value != state.missing if is_any else value.type == spec.kind
    if value.type != spec.kind:
        return 0
    record.rank, record.itemsize, record.data = spec.rank, spec.itemsize, value.payload
    if spec.form == Form.INT or spec.form == Form.BOOL:
        overflow = 0
        record.data = record.shape
        record.shape[0] = c.PyLong_AsLongLongAndOverflow(value, address(overflow))
        return not overflow
    if spec.form != Form.ARRAY:
        return 1

    needed = abi.ALIGNED | (abi.WRITEABLE if spec.partner else 0)
    if value.rank != record.rank or value.flags & needed != needed:
        return 0
    if value.dtype != spec.dtype and not c.PyArray_EquivTypes(value.dtype, spec.dtype) & 255:
        return 0
    if layout_of(value, record.itemsize) != spec.layout:
        return 0
    record.data = value.data
    for k in range(record.rank):
        # A program takes a Fortran-ordered array as its transpose.
        axis = record.rank - 1 - k if spec.layout == Layout.FORTRAN else k
        size, wanted = value.shape[axis], spec.sizes[k]
        record.shape[k] = size
        strides_of(record)[k] = value.strides[axis]
        if wanted <= abi.SAME_SIZE:
            wanted = inputs[abi.SAME_SIZE - wanted]
        if size != wanted and wanted != abi.ANY_SIZE and (wanted != abi.NOT_ONE or size == 1):
            return 0
    return 1


def edge(array: Array, upper: Word) -> Word:
    """The lowest address of the array, or the one past its highest."""
    place = array.data + (array.itemsize if upper else 0)
    for k in range(array.rank):
        span = (array.shape[k] - 1) * strides_of(array)[k]
        place += max(span, 0) if upper else min(span, 0)
    return place


def may_overlap(a: Array, b: Array) -> Word:
    return edge(a, 0) < edge(b, 1) and edge(b, 0) < edge(a, 1) and bytes_of(a) and bytes_of(b)


def box(context: Context, spec: ValueSpec, record: Array) -> Word:
    """A new object, or 0 with an exception set. It consumes the record's reference."""
    if spec.form == Form.ARRAY:
        return box_array(context, spec, record)
    value = scalar_object(spec, record)
    if spec.form == Form.OBJECT:
        release_box(context, record.data[0])
    return value


def scalar_object(spec: ValueSpec, record: Array) -> Word:
    """A new reference to a number or an object, or 0 with an exception set."""
    if spec.form == Form.NUMPY_SCALAR:
        return c.PyArray_Scalar(record.data, spec.dtype, 0)
    if spec.form == Form.BOOL:
        return c.PyBool_FromLong(record.data[0] & 1)
    if spec.form == Form.INT:
        return c.PyLong_FromLongLong(record.data[0])
    if spec.form == Form.FLOAT:
        return c.PyFloat_FromDouble(record.data[0])
    if spec.form == Form.OBJECT:
        c.Py_IncRef(object_in(record.data[0]))
        return object_in(record.data[0])
    if spec.form == Form.UNSIGNED:
        return c.PyLong_FromUnsignedLongLong(record.data[0])
    return c.PyComplex_FromDoubles(record.data[0], record.data[1])


def box_array(context: Context, spec: ValueSpec, record: Array) -> Word:
    """NumPy takes over the buffer if the result has its only reference, or else a copy."""
    header = record.buffer
    whole = header.references == 1 and header.block == record.data
    # A small view is copied too, so that it does not keep a large buffer alive.
    if not whole or header.capacity > 2 * bytes_of(record) + 4096:
        if not unshare(context, record):
            return c.PyErr_NoMemory()
        header = record.buffer
    c.Py_IncRef(spec.dtype)  # NumPy steals a reference to it.
    array: NdArray = c.PyArray_NewFromDescr(
        c.PyArray_Type, spec.dtype, record.rank, record.shape, 0, record.data, abi.WRITEABLE, 0
    )
    if not array:
        release(context, header)
        return 0
    unlink(header)
    c.Py_IncRef(state.handler)
    array.handler = state.handler
    array.flags |= OWNS_DATA
    return array


def equal(a: PyObject, b: PyObject) -> Word:
    """1 or 0, or -1 with an exception set."""
    if a.type != b.type:
        return 0
    if a.type == c.PyFloat_Type:
        # By their bits, so that NaN matches itself and -0.0 does not match 0.0.
        return a.payload[0] == b.payload[0]
    return int32(c.PyObject_RichCompareBool(a, b, 2))
