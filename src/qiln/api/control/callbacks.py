"""`debug.callback`, `debug.print` and `pure_callback`: calls from compiled code into Python.

Each becomes a `host` node, which runs on the path taken and gets copies of its arguments.

>>> qiln.jit(lambda x: qiln.debug.print("x is {}", x + 1))(1)
x is 2
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from qiln import ops
from qiln.api.core import Function, at, born_if_traced, fresh, is_leaf, map_leaves, matched
from qiln.ir import named, tree, warn_caller
from qiln.numpy.base import new_shape
from qiln.trace import values
from qiln.trace.calls import aware
from qiln.trace.control import describe
from qiln.trace.core import Tracer, active, current, integer, is_weak, supported
from qiln.trace.python import Handover, Invoke, PythonCalls, Touches
from qiln.trace.values import Apply, Call, Object, Python


@aware
class ShapeDtypeStruct:
    """Describes an array. In a compiled function its sizes may be run-time values."""

    def __init__(self, shape: Sequence[Any], dtype: Any) -> None:
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and (self.shape, self.dtype) == (other.shape, other.dtype)

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __repr__(self) -> str:
        return f"ShapeDtypeStruct(shape={self.shape}, dtype={self.dtype})"


def _require_callable(callback: Any) -> None:
    if not (callable(callback) or isinstance(callback, Object | values.BoundMethod)):
        raise TypeError(f"the callback must be callable, but is {describe(callback)}")


def _recipe(run: Function, callback: Function, *args: Any) -> tuple[Handover, Any]:
    """How Python calls `run(callback, *args)`, on copies. Python keeps no hold on the callback."""
    handover = Handover(copies=True, kept=False)
    return handover, Apply(run, handover.shared(callback), *map(handover.recipe, args))


def _portable(label: str, handover: Handover, made: Apply, collect: Any, kinds: Any) -> Any:
    """Emit the call as a node that can be printed and parsed again."""
    arguments = (*made.args[:-1], handover.complete(made.args[-1])), dict[str, Any]()
    function = values.Invocation(made.function, arguments, handover.forms, collect)
    current()[Python].calls_back = True
    return ops.host(current(), label, function, handover.operands, kinds)


@named("callback")
def _apply(callback: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return callback(*args, **kwargs)


@aware
def callback(callback: Function, *args: Any, ordered: bool = False, **kwargs: Any) -> None:
    """Call a Python function with copies of run-time values, for its effects.

    Calls happen in the program's order, so `ordered` changes nothing.
    """
    _require_callable(callback)
    if active.get() is None:
        _apply(callback, *tree.map_leaves(_copied, (args, kwargs)))
        return
    trace, (handover, made) = current(), _recipe(_apply, callback, args, kwargs)
    if trace.options.standalone:  # A captured program has no outside state to keep in step.
        _portable("debug.callback", handover, made, values.nothing, ())
    else:
        invoke = Invoke(*made.args)
        trace[PythonCalls].emit("debug.callback", handover, invoke, [], Touches.ANYTHING)


def _copied(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


@named("print_formatted")
def _print(fmt: Any, /, *args: Any, **kwargs: Any) -> None:
    if isinstance(fmt, str):
        print(fmt.format(*args, **kwargs))
    else:
        print(fmt, *args, **kwargs)


@aware
def debug_print(fmt: Any, *args: Any, ordered: bool = False, **kwargs: Any) -> None:
    """Print `fmt.format(*args, **kwargs)` at run time, or the values if `fmt` is no string."""
    if active.get() is None:
        _print(fmt, *args, **kwargs)
    elif values.holds_opaque((fmt, args, *kwargs.values())):
        current()[Python].operate("debug.print", _apply, [_print, (fmt, *args), kwargs], None, True)
    else:
        Call(_print, (fmt, *args), kwargs).emit("debug.print")


@named("checked_callback")
def _checked(
    callback: Function, args: Any, kwargs: Any, template: Any, shapes: Sequence[Any]
) -> list[np.ndarray]:
    """Call it, and check its results against a tree of dtypes and a list of shapes."""
    result, found = _apply(callback, args, kwargs), list[np.ndarray]()
    if isinstance(template, tuple | list) and isinstance(result, tuple | list):
        # A list may stand for a tuple at the top level.
        template, result = tuple(template), tuple(result)
    for path, dtype, value in matched(template, result):
        if dtype is None:
            continue
        if not is_leaf(dtype):
            raise RuntimeError(
                f"the callback gave {describe(value)} for {describe(dtype)}{at(path)}"
            )
        weak = is_weak(value) and np.can_cast(type(value), dtype, "same_kind")
        array, shape = np.array(value, dtype if weak else None), tuple(shapes[len(found)])
        if (array.dtype, array.shape) != (dtype, shape):
            raise RuntimeError(
                f"the callback must give {dtype} with shape {shape}{at(path)}, but gave "
                f"{array.dtype} with shape {array.shape}"
            )
        found.append(array)
    return found


def _description(leaf: Any) -> ShapeDtypeStruct:
    if isinstance(leaf, Tracer):
        return ShapeDtypeStruct([integer(size) for size in leaf.extents], leaf.dtype)
    leaf = np.asarray(leaf) if is_weak(leaf) else leaf
    if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
        raise TypeError(
            f"result_shape_dtypes must have shapes and dtypes, but holds {describe(leaf)}"
        )
    return ShapeDtypeStruct(leaf.shape, leaf.dtype)


@aware
def pure_callback(
    callback: Function,
    result_shape_dtypes: Any,
    *args: Any,
    vmap_method: str | None = None,
    **kwargs: Any,
) -> Any:
    """Call a Python function at run time, for its results.

    `result_shape_dtypes` is a tree of arrays or `ShapeDtypeStruct`s that describes them. The
    function may be called again by a derivative. `vmap` calls it for each element, whatever the
    `vmap_method`.
    """
    _require_callable(callback)
    wanted = tree.map_leaves(lambda x: x if x is None else _description(x), result_shape_dtypes)
    leaves = list(filter(None, tree.leaves(wanted)))
    template, shapes = tree.map_leaves(lambda x: x and x.dtype, wanted), [x.shape for x in leaves]
    if active.get() is None:
        args, kwargs = tree.map_leaves(_copied, (args, kwargs))
        rest = (array[()] for array in _checked(callback, args, kwargs, template, shapes))
    else:
        sizes = list(map(new_shape, shapes))
        handover, made = _recipe(_checked, callback, args, kwargs, template, shapes)
        kinds = [(supported(x.dtype), len(x.shape)) for x in leaves]
        results = _portable("pure_callback", handover, made, tuple, kinds)
        # A host node's results have sizes of their own. `_checked` has shown them to be these.
        rest = (fresh(ops.cast(current(), *pair)) for pair in zip(results, sizes, strict=True))
    return map_leaves(lambda x: x and next(rest), wanted)


@aware
def accelerate(func: Function | None = None, *, dev: Any = None) -> Function:
    """Marks a function of JAX code, as in Catalyst. qiln compiles it together with its caller.

    It therefore needs no callback and keeps its derivatives. It runs on the CPU, whatever `dev`.
    """
    if func is None:
        return born_if_traced(partial(accelerate, dev=dev))
    _require_callable(func)
    if (platform := getattr(dev, "platform", "cpu")) != "cpu":
        warn_caller(f"accelerate compiles this function for the CPU, and not for the {platform}")
    return func
