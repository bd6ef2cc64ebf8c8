"""The built-in `sum`. From Python 3.12 on, it makes up for the rounding errors of its own floats.

It then carries a *state*: the total, and what rounding has lost of its real and imaginary parts.
With other items those two stay zero, and the loop is a plain reduction.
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
    return result, lost + (
        (total - result) + term if abs(total) >= abs(term) else (term - result) + total
    )


def _mended(total: Any, lost: Any) -> Any:
    """After an overflow, what is lost is not finite, and means nothing."""
    return total + lost if lost and lost - lost == 0 else total


def settled(state: Any) -> Any:
    total, real, imag = state
    if type(total) is float:
        return _mended(total, real)
    if type(total) is complex:
        return complex(_mended(total.real, real), _mended(total.imag, imag))
    return total


def with_term(state: Any, term: Any) -> Any:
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
    return (settled(state) if real or imag else total) + term, 0.0, 0.0
