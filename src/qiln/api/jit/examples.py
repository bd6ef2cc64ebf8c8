"""Makes example arguments from a function's annotations, so that it compiles without a call.

Annotations are read only when code is asked for before any call. They never affect a call.

>>> @qiln.jit
... def scale(x: qiln.ShapeDtypeStruct((3,), float), factor: float):
...     return x * factor
>>> "func.func" in scale.mlir
True
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable
from typing import Annotated, Any, get_args, get_origin

import numpy as np

from qiln.api.core import Function
from qiln.ir import signature_of, tree

_NUMBERS = (bool, int, float, complex)


def not_compiled(reason: str) -> ValueError:
    return ValueError(f"nothing has been compiled yet, and {reason}: call the function first")


def example(annotation: Any) -> Any:
    """A value of the annotated type. A `TypeError` says that it leaves a dtype or a rank open."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return example(parts[0])
    if origin is tuple:
        return tuple(map(example, parts))
    if any(annotation is kind for kind in _NUMBERS):
        return annotation(1)
    if isinstance(annotation, type):
        # JAX's scalar types are not NumPy's, but they have a dtype.
        has_dtype = isinstance(getattr(annotation, "dtype", None), np.dtype)
        if has_dtype or issubclass(annotation, np.number | np.bool_):
            return annotation(1)
    elif origin is None and hasattr(annotation, "shape") and hasattr(annotation, "dtype"):
        # An abstract array of JAX's stands for one of JAX's arrays, which have their own rules.
        is_jax = type(annotation).__module__.partition(".")[0] in ("jax", "jaxlib")
        library = sys.modules["jax.numpy"] if is_jax else np
        return library.zeros(annotation.shape, annotation.dtype)
    elif tree.children(annotation):
        return tree.map_leaves(example, annotation)
    raise TypeError(f"{inspect.formatannotation(annotation)} gives no dtype and shape")


def resolved(annotation: Any, function: Function) -> Any:
    """The annotation as an object. Under `from __future__ import annotations` it is a string."""
    if not isinstance(annotation, str):
        return annotation
    return eval(annotation, getattr(inspect.unwrap(function), "__globals__", {}))


def example_arguments(function: Function) -> dict[str, Any]:
    """A value for each parameter that has no default, by name, in the order of the parameters."""
    found = {}
    for name, parameter in signature_of(function).parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if is_variadic or parameter.default is not parameter.empty:
            continue
        if parameter.annotation is parameter.empty:
            raise not_compiled(f"{name} has no annotation")
        try:
            found[name] = example(resolved(parameter.annotation, function))
        except (TypeError, NameError, AttributeError, SyntaxError) as error:
            raise not_compiled(f"the annotation of {name} will not do, since {error}") from None
    return found


def require_only_types(needed: Iterable[str], examples: Iterable[str]) -> None:
    """The examples' values are made up, so the program must not depend on them. Shapes are real."""
    for key in needed:
        name = key.replace("[", ".").partition(".")[0]
        if name in examples and ".shape[" not in key:
            raise not_compiled(f"the code depends on the value of {name}")
