"""Joins of values that live in Python, for `Merge`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from qiln.ir import CompileError
from qiln.trace.columns import Columns


def join_in_python(
    merge: Columns, name: str, values: Sequence[Any], hint: Any
) -> Callable[[], Any] | None:
    """How to build the joined value, or None if it is native."""
    return None


def was_carried_in_python(merge: Columns, hint: Any) -> bool:
    return False


def no_common_form(merge: Columns, name: str, message: str) -> CompileError:
    """What reading a variable raises if its paths give it values that no native type holds."""
    return CompileError(message, merge.trace.location)
