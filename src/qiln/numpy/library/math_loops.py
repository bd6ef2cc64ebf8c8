"""The functions of `math` that are loops over Python's numbers, and `pow` with a modulus."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from qiln.numpy.library.registry import stands_for


def _require_natural(*numbers: Any) -> None:
    for number in numbers:
        if isinstance(number, np.bool_):
            raise TypeError("the argument cannot be interpreted as an integer")
        # The shift raises `TypeError` for anything but an integer.
        if number >> 0 < 0:
            raise ValueError(f"the argument must be a non-negative integer, not {number}")


@stands_for(math.isqrt)
def _isqrt(value: Any, /) -> int:
    _require_natural(value)
    root = int(math.sqrt(value))
    # The float root may be slightly off. Comparing by division cannot overflow.
    while root and root > value // root:
        root -= 1
    while root + 1 <= value // (root + 1):
        root += 1
    return root


def _times(a: Any, b: Any, modulus: Any) -> Any:
    """A number that is congruent to `a * b`, and at most about half the modulus in size.

    Half of `b` is taken at a time, so that floats can tell the quotient. The products then wrap,
    but the remainder is right, since it fits.
    """
    total = np.int64(0)
    for half in (b >> 32, b & 0xFFFFFFFF):
        quotient = np.rint((total * 2.0**32 + a * 1.0 * half) / modulus).astype(np.int64)
        total = (total << 32) + a * half - quotient * modulus
    return total


def _inverse(number: Any, modulus: Any) -> Any:
    """Euclid's algorithm, in which each remainder is congruent to its factor times the number."""
    before, rest, earlier, factor = modulus, number % modulus, np.int64(0), np.int64(1)
    while rest:
        following = before % rest
        earlier, factor = factor, earlier - before // rest * factor
        before, rest = rest, following
    if before != 1 and before != -1:
        raise ValueError("base is not invertible for the given modulus")
    return earlier * before


@stands_for("modular power")
def _modular_power(base: Any, exponent: Any, mod: Any) -> int:
    if not (isinstance(base, int) and isinstance(exponent, int) and isinstance(mod, int)):
        if type(base) is complex or type(exponent) is complex or type(mod) is complex:
            raise ValueError("complex modulo")
        raise TypeError("pow() 3rd argument not allowed unless all arguments are integers")
    if not mod:
        raise ValueError("pow() 3rd argument cannot be 0")
    total, square, modulus = np.int64(1), np.int64(base), np.int64(mod)
    square = _inverse(square, modulus) if exponent < 0 else square % modulus
    bits = np.abs(np.int64(exponent)).astype(np.uint64)
    while bits:
        if bits & 1:
            total = _times(square, total, modulus)
        square, bits = _times(square, square, modulus), bits >> 1
    return int(total % modulus)


@stands_for(math.perm, math.factorial)
def _perm(n: Any, k: Any = None, /) -> int:
    k = n if k is None else k
    _require_natural(n, k)
    return math.prod(range(n - k + 1, n + 1)) if k <= n else 0


@stands_for(math.comb)
def _comb(n: Any, k: Any, /) -> int:
    _require_natural(n, k)
    total = int(k <= n)
    for step in range(1, min(k, n - k) + 1):
        # Dividing first keeps every product as small as the result.
        shared = math.gcd(total, step)
        total = total // shared * ((n - step + 1) // (step // shared))
    return total


@stands_for(math.lcm)
def _lcm(*integers: Any) -> int:
    # The gcd rejects what is no integer. A zero must come before any overflow.
    total = math.gcd(1, *integers) * all(value != 0 for value in integers)
    for value in integers:
        total = abs(total // math.gcd(total, value) * int(value)) if total else 0
    return total


@stands_for(math.prod)
def _prod(iterable: Any, /, *, start: Any = 1) -> Any:
    for item in iterable:
        start = start * item
    return start


@stands_for(math.dist)
def _dist(p: Any, q: Any, /) -> float:
    total = 0.0
    for a, b in zip(p, q, strict=True):
        total = math.hypot(total, float(a) - float(b))
    return total


@stands_for(math.isclose)
def _isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> bool:
    if rel_tol < 0 or abs_tol < 0:
        raise ValueError("tolerances must be non-negative")
    a, b = float(a), float(b)
    if a == b or math.isinf(a) or math.isinf(b):
        return bool(a == b)
    return bool(abs(a - b) <= rel_tol * max(abs(a), abs(b)) or abs(a - b) <= abs_tol)
