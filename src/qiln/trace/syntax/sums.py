"""The built-in `sum`, which from Python 3.12 on compensates for the rounding errors of floats.

Its loop carries a *state*: the total, and the errors of its real and imaginary parts. Unless the
items are Python's floats those errors stay zero, and the loop is a plain reduction.
"""

from __future__ import annotations

import sys
from typing import Any

__traced__ = True

IS_COMPENSATED = sys.version_info >= (3, 12)
_OF_EVERY_NUMBER = sys.version_info >= (3, 14)


def _added(total: Any, lost: Any, term: Any) -> tuple[Any, Any]:
    """Neumaier's step: the smaller operand is the one that loses bits."""
    result = total + term
    error = (total - result) + term if abs(total) >= abs(term) else (term - result) + total
    return result, lost + error


def _corrected(total: Any, lost: Any) -> Any:
    """After an overflow the error is not finite, and is ignored."""
    return total + lost if lost and lost - lost == 0 else total


def settled(state: Any) -> Any:
    """The sum that a state stands for."""
    total, real, imag = state
    if type(total) is float:
        return _corrected(total, real)
    if type(total) is complex:
        return complex(_corrected(total.real, real), _corrected(total.imag, imag))
    return total


def with_term(state: Any, term: Any) -> Any:
    """The state after one more item. The cases are those of CPython's own loop."""
    total, real, imag = state
    is_whole = type(term) is int or type(term) is bool
    if (type(term) is float or (is_whole and _OF_EVERY_NUMBER)) and type(total) is float:
        total, real = _added(total, real, float(term))
        return total, real, imag
    if is_whole and type(total) is float:
        return total + term, real, imag
    is_pythons = is_whole or type(term) is float or type(term) is complex
    if _OF_EVERY_NUMBER and is_pythons and type(total) is complex:
        x, y = total.real, total.imag
        x, real = _added(x, real, float(term.real))
        if type(term) is complex:
            y, imag = _added(y, imag, term.imag)
        return complex(x, y), real, imag
    # Any other item ends the compensation.
    return (settled(state) if real or imag else total) + term, 0.0, 0.0
