"""The attributes and methods of arrays and numbers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import BOOL, COMPLEX128, FLOAT64, Failure, product
from qiln.numpy.base import as_array, shape_of
from qiln.numpy.functions import creation, dtype_views, shapes
from qiln.numpy.functions.compiled_routines import sort
from qiln.trace import core
from qiln.trace.core import Array, Tracer, current, implements, integer, native_form, wrap
from qiln.trace.numbers import by_case, only_element
from qiln.trace.values import show_byte_order

_AS_FUNCTIONS = (
    "all any argmax argmin argsort choose clip cumprod cumsum diagonal dot max mean min nonzero "
    "prod put ravel repeat round searchsorted squeeze std sum swapaxes take trace var"
)


@by_case
def _part(name: str, value: Any) -> Any:
    """`.real` or `.imag`."""
    trace, value = current(), value if isinstance(value, Tracer) else as_array(value)
    if value.dtype.kind != "c":
        if name == "real":
            # The unary plus makes an int of Python's bool, as `True.real` does.
            return +value if value.weak else value
        zeros = native_form(np.zeros_like)(value)
        zeros.read_only = True
        if isinstance(value, Array):
            return zeros
        return (+value).python_type(0) if value.weak else zeros[()]
    if isinstance(value, Array):
        return core.complex_part(name, value)
    return wrap(ops.ufunc(trace, name, value.read()), value.weak)


def _conjugate(value: Tracer) -> Any:
    if value.dtype.kind != "c":
        return _part("real", value)
    result = core.dispatch(np.conjugate, value)
    return wrap(result.read(), weak=True) if value.weak else result


def _item(value: Tracer) -> Any:
    failure = Failure(ValueError, "can only convert an array of size 1 to a Python scalar")
    element = wrap(only_element(value, failure))
    if value.dtype.kind in "iu":
        return integer(core.as_size(element))
    dtype = {"b": BOOL, "f": FLOAT64, "c": COMPLEX128}[value.dtype.kind]
    return wrap(core.as_operand(element, dtype), weak=True)


def _tolist(value: Any) -> Any:
    if not value.extents:
        return _item(value)
    return current().upcalls.interpret(_rows_as_lists, [value], {})


def _rows_as_lists(array: Any) -> list[Any]:
    return [row.tolist() for row in array]


def _astype(value: Tracer, dtype: Any, order: str = "K", *, copy: bool = True) -> Any:
    if not isinstance(value, Array):
        return creation.astype(value, dtype)
    order = shapes.settled_order(value, order, "K")
    return creation.array(value, np.dtype(dtype), copy=copy or None, order=order)


def _bit_length(number: int) -> int:
    count, rest = 0, abs(number)
    while rest:
        count, rest = count + 1, rest >> 1
    return count


class Flat(core.RunTime):
    """`a.flat`, for reading and writing by position."""

    python_type = np.flatiter

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, array: Array) -> None:
        self._array, self._birth, self._is_used = array, current().scope, False

    def __getitem__(self, key: Any) -> Any:
        return shapes.flat_copy(self._array)[key].copy()

    def __setitem__(self, key: Any, value: Any) -> None:
        native_form(np.put)(self._array, native_form(np.arange)(self._array.size)[key], value)

    def __iter__(self) -> Iterator[Any]:
        """Each element is read when its turn comes, since the loop may write to later ones."""
        trace, array = current(), as_array(self._array)
        if self._is_used or any(scope.loop for scope in trace.since(self._birth)):
            trace.refuse("going on with a .flat iterator cannot be compiled. Use .ravel()")
        self._is_used = True
        return (array[index] for index in np.ndindex(*map(operator.index, array.shape)))

    def __eq__(self, other: object) -> Any:
        return shapes.flat_copy(self._array) == other

    def __ne__(self, other: object) -> Any:
        return shapes.flat_copy(self._array) != other


def _sort(array: Array, axis: Any = -1, kind: Any = None, **options: Any) -> None:
    if options.keys() - {"stable", "descending"}:
        raise core.Unsupported
    array[...] = sort(array, axis, kind, **options)


def _fill(array: Array, value: Any) -> None:
    if shape_of(value) or isinstance(value, list | tuple):
        raise core.Unsupported  # What NumPy makes of a sequence depends on the dtype.
    array[...] = value


def _reshape(array: Tracer, *shape: Any, order: str = "C") -> Array:
    return shapes.reshape(array, shape[0] if len(shape) == 1 else shape, order)


def _transpose(array: Tracer, *axes: Any) -> Array:
    return shapes.transpose(array, axes[0] if len(axes) == 1 else axes or None)


_METHODS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _AS_FUNCTIONS.split()},
    "astype": _astype,
    "compress": lambda a, condition, axis=None: np.compress(condition, a, axis),
    "sort": _sort,
    "bit_length": lambda a: current().upcalls.interpret(_bit_length, [a], {}),
    "is_integer": lambda a: native_form(bool)(np.isfinite(a) & (np.floor(a) == a)),
    "conj": _conjugate,
    "conjugate": _conjugate,
    "copy": lambda a, order="C": (
        creation.array(a, order=order or "C") if isinstance(a, Array) else a
    ),
    "fill": _fill,
    "flatten": lambda a, order="C": shapes.flat_copy(shapes.in_order(as_array(a), order)),
    "item": _item,
    "reshape": _reshape,
    "tolist": _tolist,
    "transpose": _transpose,
    "view": dtype_views.view,
}


def _dtype(value: Tracer) -> np.dtype[Any]:
    show_byte_order(value)
    return value.dtype


def _bound(name: str, value: Tracer) -> Callable[..., Any]:
    method = _METHODS[name]
    implementation = core.rule_for(method).implementation or method
    return core.Method(f"ndarray.{name}", getattr(value.python_type, name), implementation, value)


core.ATTRIBUTES.update({name: partial(_bound, name) for name in _METHODS})
core.ATTRIBUTES.update(
    dtype=_dtype,
    flat=Flat,
    itemsize=lambda a: a.dtype.itemsize,
    nbytes=lambda a: integer(product(a.extents) * a.dtype.itemsize),
    ndim=lambda a: len(a.extents),
    shape=lambda a: tuple(map(integer, a.extents)),
    size=lambda a: integer(product(a.extents)),
    T=lambda a: shapes.transpose(a) if isinstance(a, Array) else a,
    mT=lambda a: shapes.swapaxes(a, -1, -2),
    real=partial(_part, "real"),
    imag=partial(_part, "imag"),
)
implements(np.real)(core.ATTRIBUTES["real"])
implements(np.imag)(core.ATTRIBUTES["imag"])


@implements(np.result_type)
def _result_type(*values: Any) -> np.dtype[Any]:
    def sample(value: Any) -> Any:
        if not isinstance(value, Tracer):
            return as_array(value).dtype if isinstance(value, core.RunTime) else value
        return value.python_type(0) if core.is_weak(value) else value.dtype

    return np.result_type(*map(sample, values))


implements(np.iscomplexobj)(lambda x: as_array(x).dtype.kind == "c")
implements(np.isrealobj)(lambda x: as_array(x).dtype.kind != "c")
implements(np.isscalar)(
    lambda element: isinstance(element, Tracer) and not isinstance(element, Array)
)
