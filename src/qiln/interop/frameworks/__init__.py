"""Lets JAX, PyTorch and Autograd differentiate a compiled function, by qiln's own reverse mode.

No variant takes a value that a framework tracks, so such a call reaches the dispatcher's miss,
which sends it here. `calls` makes it a flat function of arrays, with derivatives of every order.
Each framework's module presents that as one of its own primitives.

Importing this imports no framework.
"""

from __future__ import annotations

import re
import sys
from functools import cache, partial
from typing import Any

from qiln.ir import CompileError, load
from qiln.trace.values import FRAMEWORKS, Framework

__all__: list[str] = []


def _version(package: str) -> str:
    from importlib import metadata  # It is slow to import.

    return getattr(sys.modules[package], "__version__", None) or metadata.version(package)


@cache
def _bridge(name: str, package: str, oldest: str) -> Any:
    version = _version(package)
    found, needed = ([*map(int, re.findall(r"\d+", text)[:2])] for text in (version, oldest))
    if found < needed:
        raise CompileError(
            f"{name} {version} is too old for compiled functions. Install {oldest} or later"
        )
    try:
        return load(f"{__name__}.in_{package}")
    except (ImportError, AttributeError) as error:
        raise CompileError(f"qiln does not support {name} {version}: {error}") from error


def _call(name: str, package: str, oldest: str, *call: Any) -> Any:
    __tracebackhide__ = True
    return _bridge(name, package, oldest).apply(*call)


def _add(
    name: str, oldest: str, module: str, kind: str, flag: str | None = None, is_eager: bool = True
) -> None:
    call = partial(_call, name, module.partition(".")[0], oldest)
    FRAMEWORKS.append(Framework(module, kind, flag, is_eager, call))


_add("JAX", "0.10", "jax.core", "Tracer", is_eager=False)
_add("PyTorch", "2.3", "torch", "Tensor", "requires_grad")
_add("Autograd", "1.7", "autograd.tracer", "Box")
