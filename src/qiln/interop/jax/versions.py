"""The tracer's `ArrayLibrary` for JAX, which looks at JAX's version before anything else is loaded.

With a supported version, each function is that of `frontend.py`. With any other, even importing
that file may fail. So `_Unsupported` stands in, and leaves all of JAX's work to Python.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import jax

from qiln.ir import Action, load
from qiln.trace.core import Axes, Source, current, is_user_class
from qiln.trace.outside import Outside

SUPPORTED = ("0.10",)


def _stop() -> NoReturn:
    trace, versions = current(), " or ".join(SUPPORTED)
    # Python can make the call instead, but would hide it from a transformation or a circuit.
    is_needed = trace.needs_native or trace[Outside].transformation is not None
    stop = trace.forbid if is_needed else trace.refuse
    stop(f"qiln compiles JAX {versions}, and this is JAX {jax.__version__}")


class _Unsupported:
    def owns(self, value: Any) -> bool:
        is_jaxs = not is_user_class(value if isinstance(value, type) else type(value))
        return isinstance(value, jax.Array) or (callable(value) and is_jaxs)

    def admit(self, source: Source, dynamic: bool | None, axes: Axes) -> Any:
        if isinstance(source.value, jax.Array):
            _stop()
        current()[Outside].step(Action.IS, source, source.value)
        return source.value

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        _stop()

    def adopt(self, value: Any) -> Any:
        return value

    def lend_attribute(self, array: Any, name: str) -> Any:
        return _stop() if name == "at" else None


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    if ".".join(jax.__version__.split(".")[:2]) not in SUPPORTED:
        return getattr(_Unsupported(), name)
    return getattr(load("qiln.interop.jax.frontend"), name)
