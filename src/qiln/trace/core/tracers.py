"""The stand-ins for numbers and arrays that are known only at run time.

They hold no arithmetic of their own. Each operator and NumPy function is looked up in `rules.py`,
and each method in `ATTRIBUTES`. `qiln.numpy` and `trace/numbers` fill both tables.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from types import BuiltinMethodType
from typing import Any, NoReturn

import numpy as np

from qiln import ir, ops
from qiln.ir import INT64, INT64_MAX, UINT64, CompileError, Const, DType, Operand, Shape, Size, tree
from qiln.trace.core.context import active, current
from qiln.trace.core.provenance import Provenance
from qiln.trace.core.rules import dispatch, invoke, native_form
from qiln.trace.core.storage import READ_ONLY, Order, Storage

ATTRIBUTES: dict[str, Callable[[Any], Any]] = {}
"""How to read each attribute or method of a traced number or array."""
PYTHON_DTYPES: dict[type, DType] = {
    bool: ir.BOOL,
    int: INT64,
    float: ir.FLOAT64,
    complex: ir.COMPLEX128,
}
DTYPE_ADVICE = "Use bool, an integer of up to 64 bits, float32, float64, complex64 or complex128"
_CANONICAL = {dtype: np.dtype(dtype.name) for dtype in ir.DTYPE_NAMES}
_PYTHON_TYPES = {dtype: kind for kind, dtype in PYTHON_DTYPES.items()}


class RunTime:
    """Stands for a value that is known only at run time."""

    python_type: Any

    def for_python(self) -> Any:
        """What to hand to Python. A value whose type depends on the path gives a `Choice`."""
        return self

    def narrowed(self) -> Any:
        """A union without the members that the branches around the current point rule out."""
        return self


class Tracer(RunTime):
    """A run-time number or array. It has the operators and methods of the real one."""

    dtype: DType
    extents: Shape = ()
    """The shape, as sizes."""
    weak = False
    """Whether it stands for one of Python's own numbers."""
    is_foreign = False
    """Whether another library's rules apply to it. See `ForeignArray`."""
    __array_priority__ = 1000

    _token: object
    _made_at: ir.Location

    def _note_birth(self) -> None:
        trace = current()
        self._token, self._made_at = trace.token, trace.location

    @property
    def is_live(self) -> bool:
        trace = active.get()
        return trace is not None and trace.token is self._token

    def require_live(self) -> None:
        if not self.is_live:
            raise self.escaped("this")

    def escaped(self, name: str) -> CompileError:
        """The error for a use after its trace has ended."""
        trace = active.get()
        use = "" if trace is None else "\nand is used at"
        return CompileError(
            f"{name} is a traced value that outlived its compiled call, where it stood for data "
            "that did not exist yet. Return it, or hand it out with qiln.debug.callback. "
            f"It was made at\n{self._made_at}{use}",
            None if trace is None else trace.location,
        )

    def read(self) -> Operand:
        raise NotImplementedError

    def converted(self, dtype: DType) -> Operand:
        return ops.convert(current(), self.read(), dtype)

    def to_operand(self, dtype: DType) -> Operand:
        """Its value in a dtype. As in NumPy, a Python int that does not fit raises an error."""
        narrows = self.weak and self.dtype == INT64 and dtype.kind in "iu" and dtype != INT64
        if narrows and (trace := current()).options.checks:
            limits, (least, most) = np.iinfo(dtype), trace.facts.range(self.to_size())
            if least < limits.min or most > limits.max:
                operand = self.read()
                low, high = (Const(min(int(b), INT64_MAX), INT64) for b in (limits.min, limits.max))
                above = ops.ufunc(trace, "greater_equal", operand, low)
                below = ops.ufunc(trace, "less_equal", operand, high)
                message = f"Python integer {{0}} out of bounds for {dtype}"
                failure = ir.Failure(OverflowError, message)
                ops.check(trace, ops.ufunc(trace, "bitwise_and", above, below), failure, [operand])
        return self.converted(dtype)

    def to_size(self) -> Size:
        if self.extents or self.dtype.kind not in "biu":
            return Size.of(operator.index(self))  # This raises Python's own TypeError.
        trace, operand = current(), self.read()
        if self.dtype == UINT64:
            fits = ops.ufunc(trace, "less_equal", operand, Const(INT64_MAX, UINT64))
            failure = ir.Failure(OverflowError, "{0} does not fit in a signed 64-bit integer")
            ops.check(trace, fits, failure, [operand])
        return ir.size_of(self.converted(INT64))

    def concrete(self, purpose: str) -> Any:
        """Its value now, for Python's own use. This may unroll loops or specialise inputs."""
        self.require_live()
        trace = current()
        message = (
            f"{purpose} needs a value that is known only at run time. Pass what it depends on as a "
            "static argument, or use NumPy operations on it"
        )
        error = CompileError(message, trace.location, needs_value=True)
        value = trace[Provenance].concrete(self.read(), error)
        if self.weak:
            return value.item()
        if isinstance(self, Array):
            value = np.array(value)
            value.flags.writeable = False
        return value

    def __bool__(self) -> bool:
        truth = self._apply(bool, self)
        return bool(truth.concrete("this truth test") if isinstance(truth, Tracer) else truth)

    def __index__(self) -> int:
        if self.extents or self.dtype.kind not in "biu":
            name = self.python_type.__name__
            raise TypeError(f"'{name}' object cannot be interpreted as an integer")
        return int(self.concrete("this use as a Python integer"))

    def __int__(self) -> int:
        return int(self.concrete("this conversion to int"))

    def __float__(self) -> float:
        return float(self.concrete("this conversion to float"))

    def __complex__(self) -> complex:
        return complex(self.concrete("this conversion to complex"))

    def __hash__(self) -> int:
        return hash(self.concrete("a dict key or set member"))

    def __format__(self, spec: str) -> str:
        return format(self.concrete("formatting as text"), spec)

    def __str__(self) -> str:
        return format(self)

    def __repr__(self) -> str:
        if not self.is_live:
            return f"<traced value from {self._made_at.file}, line {self._made_at.line}>"
        return repr(self.concrete("formatting as text"))

    def _apply(self, function: Any, *operands: Any) -> Any:
        self.require_live()
        return native_form(function)(*operands)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.concrete("a library that takes NumPy arrays"), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        self.require_live()
        if method == "__call__":
            return dispatch(ufunc, *args, **kwargs)
        return dispatch(getattr(np.ufunc, method), ufunc, *args, **kwargs)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        self.require_live()
        return dispatch(function, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        kind, trace = self.python_type, active.get()
        for_plugin = trace is not None and trace.upcalls.plugin_has_control()
        if for_plugin and self.weak and name in ATTRIBUTES and not hasattr(kind, name):
            # The plugin's library takes any tracer for an array, so it gets a NumPy scalar's.
            return Scalar(self.read(), False).__getattr__(name)
        if name.startswith("__") or not hasattr(kind, name):
            raise AttributeError(f"'{kind.__name__}' object has no attribute '{name}'")
        self.require_live()
        if name in ATTRIBUTES:
            return ATTRIBUTES[name](self)
        if not callable(method := getattr(kind, name)):
            current().refuse(f"{kind.__name__}.{name} cannot be compiled")
        return Method(f"{kind.__name__}.{name}", method, None, self)

    def __getitem__(self, key: Any) -> Any:
        if self.weak:
            raise TypeError(f"'{self.python_type.__name__}' object is not subscriptable")
        return self._apply(operator.getitem, self, key)

    def __copy__(self) -> Any:
        return self._apply(np.copy, self) if isinstance(self, Array) else self

    def __deepcopy__(self, _: Any) -> Any:
        return self.__copy__()

    def __reduce__(self) -> NoReturn:
        self.require_live()
        message = "a value that is known only at run time cannot be pickled"
        current().refuse(message, needs_value=True)


class Scalar(Tracer):
    """A Python number or a NumPy scalar. A Python int is kept as a size until it is needed."""

    def __init__(self, value: Operand | Size, weak: bool) -> None:
        self._note_birth()
        self.content, self.weak = value, weak
        self.dtype = INT64 if isinstance(value, Size) else value.dtype

    def read(self) -> Operand:
        content = self.content
        return ops.size(current(), content) if isinstance(content, Size) else content

    def to_size(self) -> Size:
        return self.content if isinstance(self.content, Size) else super().to_size()

    @property
    def python_type(self) -> type:
        return _PYTHON_TYPES[self.dtype] if self.weak else self.dtype.type


class Array(Tracer):
    """A window on a storage, so that views of one array see each other's writes.

    `position` maps an index into the array to one into the storage. If `flattened`, that is an
    index into the storage as one vector.
    """

    __hash__ = None  # type: ignore[assignment]
    python_type = np.ndarray
    is_merged = False
    """Whether it stands for one of several arrays, by the path taken."""

    def __init__(
        self,
        storage: Storage,
        window: tuple[Shape, Shape] | None = None,
        flattened: bool = False,
        read_only: bool = False,
    ) -> None:
        self._note_birth()
        self.storage, self.flattened, self.read_only = storage, flattened, read_only
        self.dtype, shape = storage.type
        self.position, self.extents = window or (ir.identity_index(len(shape)), shape)

    @property
    def is_whole(self) -> bool:
        shape = self.storage.type.shape
        return not self.flattened and ops.is_whole(self.position, self.extents, shape)

    @property
    def offset(self) -> Size:
        """Where element `($0, $1, ...)` lies in the flattened storage."""
        if self.flattened:
            return self.position[0]
        return ir.linear_offset(self.position, ir.dense_strides(self.storage.type.shape))

    def window(self, position: Shape, extents: Shape) -> Array:
        """A view, given by an index into this array."""
        index = ir.compose(self.position, position)
        return Array(self.storage, (index, extents), self.flattened, self.read_only)

    def contents(self) -> Operand:
        """The value that `position` indexes."""
        value = self.storage.read()
        if self.flattened:
            return ops.reshape(current(), value, (ir.product(value.shape),))
        return value

    def replace_contents(self, value: Operand) -> None:
        if self.read_only:
            raise ValueError(READ_ONLY)
        self.storage.write(ops.reshape(current(), value, self.storage.type.shape))

    def read(self) -> Operand:
        if not self.flattened and (part := self.storage.load(self.position, self.extents)):
            return part
        trace, contents = current(), self.contents()
        if not contents.shape:
            # A window on a 0-d storage repeats its one element.
            return ops.full(trace, contents, self.extents)
        # A window on the whole value needs no view, even if its sizes are spelled differently.
        is_identity = self.position == ir.identity_index(len(self.extents))
        if is_identity and all(map(trace.facts.equal, self.extents, contents.shape)):
            return ops.cast(trace, contents, self.extents)
        return ops.view(trace, contents, self.position, self.extents)

    def write(self, value: Operand) -> None:
        """`value` has this array's dtype and shape."""
        # Shared and derived storages can write a window directly.
        if not self.read_only and not self.flattened and self.storage.store(self.position, value):
            return
        trace, contents = current(), self.contents()
        self.storage.prepare_write()
        if not contents.shape:
            value = ops.view(trace, value, (ir.ZERO,) * len(value.shape))
        self.replace_contents(ops.update(trace, contents, self.position, value))

    def __setitem__(self, key: Any, value: Any) -> None:
        self._apply(operator.setitem, self, key, value)

    def __len__(self) -> int:
        return operator.index(self._apply(len, self))

    def __iter__(self) -> Iterator[Any]:
        return (self[k] for k in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(self._apply(operator.contains, self, value))


class Method(RunTime):
    """A traced value's method, bound."""

    python_type = BuiltinMethodType

    def __init__(self, name: str, method: Any, implementation: Any, value: Tracer) -> None:
        self.parts, self.__self__ = (name, method, implementation), value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return invoke(*self.parts, (self.__self__, *args), kwargs)


def _operator_method(function: Any, reflected: bool = False) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        operands[0].require_live()
        if isinstance(last := operands[-1], Array) and last.is_foreign and not reflected:
            return NotImplemented  # Python then asks the other library's array.
        return native_form(function)(*(operands[::-1] if reflected else operands))

    return apply


for _name in "eq ne lt le gt ge neg pos abs invert".split():  # noqa: SIM905
    setattr(Tracer, f"__{_name}__", _operator_method(getattr(operator, _name)))
for _name in "add sub mul truediv floordiv mod divmod pow matmul and or xor lshift rshift".split():  # noqa: SIM905
    _function = divmod if _name == "divmod" else getattr(operator, f"__{_name}__")
    setattr(Tracer, f"__{_name}__", _operator_method(_function))
    setattr(Tracer, f"__r{_name}__", _operator_method(_function, reflected=True))
    # Only an array changes in place. For a number, Python falls back on the plain operator.
    if _function is not divmod:
        setattr(Array, f"__i{_name}__", _operator_method(getattr(operator, f"i{_name}")))


def supported(dtype: Any) -> DType:
    """The dtype in the one form that the IR uses. Refuses a dtype that cannot be compiled."""
    native: DType = np.dtype(dtype).newbyteorder("=")
    if native not in _CANONICAL:
        current().refuse(f"the dtype {native} cannot be compiled. {DTYPE_ADVICE}")
    if not np.dtype(dtype).isnative and not current().needs_native:
        current().refuse(f"the byte order of the dtype {np.dtype(dtype)} cannot be compiled")
    return _CANONICAL[native]


def wrap(operand: Operand, weak: bool = False) -> Any:
    """The operand as traced code holds it: a new array, a scalar, or a plain number if known."""
    if operand.shape:
        return Array(Storage(operand))
    if isinstance(operand, Const):
        return operand.value.item() if weak else operand.value
    return Scalar(operand, weak)


def integer(size: Size) -> Any:
    """A size as a Python int."""
    return Scalar(size, weak=True) if size.constant is None else size.constant


def constant_array(array: np.ndarray) -> Array:
    supported(array.dtype)
    # The storage holds the axes in memory order, and the window puts them back.
    dense = array.transpose(order := order_of(array))
    return permuted(Storage(ops.constant(current(), dense), dense.flags.c_contiguous), order)


def sorted_axes(strides: Mapping[int, int], rank: int) -> Order:
    """The axes by falling stride. Those without one keep their places."""
    rest = iter(sorted(strides, key=lambda k: -strides[k]))
    return tuple(next(rest) if k in strides else k for k in range(rank))


def order_of(array: np.ndarray) -> Order:
    strides = {k: abs(step) for k, step in enumerate(array.strides) if step and array.shape[k] > 1}
    return sorted_axes(strides, array.ndim)


def permuted(storage: Storage, order: Order) -> Array:
    """The array whose axes, taken in this order, are the storage's."""
    shape, axes = storage.type.shape, ir.identity_index(len(order))
    extents = tuple(shape[order.index(k)] for k in range(len(order)))
    return Array(storage, (tuple(axes[k] for k in order), extents))


def is_number(value: Any) -> bool:
    return isinstance(value, Scalar | np.number | np.bool_) or type(value) in PYTHON_DTYPES


def constant_of(number: Any) -> Any:
    """The number if it is known now, or else None."""
    if not isinstance(number, Tracer):
        return number
    content = vars(number).get("content")
    return content.value.item() if isinstance(content, Const) else None


def is_weak(value: Any) -> bool:
    return value.weak if isinstance(value, Tracer) else type(value) in PYTHON_DTYPES


def dtype_of(value: Any) -> DType:
    if isinstance(value, Tracer):
        return value.dtype
    return PYTHON_DTYPES[type(value)] if is_weak(value) else supported(value.dtype)


def common_dtype(*values: Any) -> DType:
    """NumPy's promotion, in which Python's own numbers give way."""
    samples = (dtype_of(v).type(0).item() if is_weak(v) else dtype_of(v) for v in values)
    return supported(np.result_type(*samples))


def as_size(value: Any) -> Size:
    """What `operator.index` gives."""
    if isinstance(value, Tracer):
        return value.to_size()
    number = operator.index(value)
    if not ir.INT64_MIN <= number <= INT64_MAX:
        raise OverflowError(f"{number} does not fit in a 64-bit integer")
    return Size.of(number)


def as_operand(value: Any, dtype: DType) -> Operand:
    """A number or traced array in a dtype. As in NumPy, a Python int must fit it."""
    if isinstance(value, Tracer):
        return value.to_operand(dtype)
    if type(value) in PYTHON_DTYPES and dtype.kind != "b":
        with np.errstate(all="ignore"):
            return Const(np.array(value, dtype)[()], dtype)
    return ops.convert(current(), Const(value, dtype_of(value)), dtype)


def holds_tracer(value: Any) -> bool:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    items = tree.children(value)
    return isinstance(value, RunTime) if items is None else any(map(holds_tracer, items.values()))
