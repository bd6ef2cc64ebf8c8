"""The parts of `math` that are loops over Python's own numbers."""

from __future__ import annotations

import math
from typing import Any

from qiln.numpy.library.registry import stands_for


def _require_natural(*numbers: Any) -> None:
    for number in numbers:
        if number >> 0 < 0:
            raise ValueError(f"the argument must be a non-negative integer, not {number}")


@stands_for(math.isqrt)
def _isqrt(n: Any, /) -> int:
    _require_natural(n)
    root = int(math.sqrt(n))
    while root and root > n // root:
        root -= 1
    while root + 1 <= n // (root + 1):
        root += 1
    return root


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
        total = total // shared * ((int(n) - step + 1) // (step // shared))
    return total


@stands_for(math.lcm)
def _lcm(*integers: Any) -> int:
    total = 1
    for value in integers:
        shared = math.gcd(total, value)
        total = total // shared * abs(int(value)) if shared else 0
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
