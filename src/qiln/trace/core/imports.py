"""Imports, which run a module's code: a statement, or the first use of a lazy one (Python 3.15)."""

from __future__ import annotations

import sys
import types
from typing import Any

from qiln.trace.core.context import current

_LAZY = getattr(types, "LazyImportType", None)


def may_import_now() -> bool:
    """Whether the code that is being traced is sure to run, or else cannot be left to Python."""
    trace = current()
    return trace.scope is trace.root or trace.needs_native


def is_lazy(value: Any) -> bool:
    """Whether it stands in a module's globals for an import that has not happened."""
    return type(value) is _LAZY


def is_loaded(lazy: Any) -> bool:
    """Whether resolving it would run no code. Only its `repr` tells what it imports."""
    target = repr(lazy).partition("'")[2].rpartition("'")[0]
    module, _, name = target.rpartition(".")
    member = getattr(sys.modules.get(module), "__dict__", {}).get(name, lazy)
    return target in sys.modules or not is_lazy(member)


def resolve(names: dict[str, Any], name: str) -> Any:
    """Import it, and put the result in its place, as Python does when it reads the global."""
    value = names[name] = names[name].resolve()
    return value
