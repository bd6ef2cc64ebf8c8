"""Imports the parts of qiln that a program which only uses `jit` never needs.

They would add a fifth to the time until its first result.
"""

from __future__ import annotations

import gc
import importlib
import sys
from contextvars import Context
from types import ModuleType

LAZY_PACKAGES = (
    "qiln.api.autodiff",
    "qiln.api.vmap",
    "qiln.api.lax",
    "qiln.quantum",
    "qiln.inspection",
    "qiln.text",
)
"""`import qiln` loads none of these. A public name is that of the first one that has it."""


def load(module: str) -> ModuleType:
    """Import a module of qiln's. A trace that is under way sees nothing of that."""
    if module in sys.modules:
        return importlib.import_module(module)  # It waits if another thread is still loading it.
    collects = gc.isenabled()
    gc.disable()  # An import makes many objects and no garbage.
    try:
        return Context().run(importlib.import_module, module)
    finally:
        if collects:
            gc.enable()


def load_everything() -> None:
    """Register every op, name and kind of object that text or a pickle may hold."""
    for package in LAZY_PACKAGES:
        load(package)
