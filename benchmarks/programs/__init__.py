"""Loops as people write them by hand, and array code on more data than the cache holds."""

from programs import arrays, dependent_loops, independent_loops, nests  # noqa: F401
from programs.registry import ARRAYS, LOOPS

PROGRAMS = LOOPS | ARRAYS

__all__ = ["ARRAYS", "LOOPS", "PROGRAMS"]
