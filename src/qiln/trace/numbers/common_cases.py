"""Finds the cases of an operator on unions whose result another case has computed already.

In `s + v`, where each is the int 0 or a float64, the sum of the two ints converted to float64 is
also what adding the float64 payloads gives. That payload then needs no select, so a loop of such
sums is a reduction.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from qiln.ir import FLOAT64, DType
from qiln.trace.core import Scalar, constant_of, dtype_of, is_weak
from qiln.trace.numbers.kinds import PYTHON_INT
from qiln.trace.numbers.mixed import Case, Mixed, UnionMember, bounds_of, kinds_of

_RING = ("add", "subtract", "multiply", "negative", "positive")
"""The operators that commute with wrapping to a narrower integer."""
_SMALL = 2**22
"""The sum of two ints of this size is exact in float32."""


def shared_result(name: str, is_comparison: bool, case: Case, cases: Sequence[Case]) -> Any:
    """The result of `case`, with other cases' results as its payloads where those agree."""
    result, operands = case.result, case.operands
    if isinstance(result, Mixed) or any(kinds_of(n)[0].literal for n in (result, *operands)):
        return result
    (kind,), payloads = kinds_of(result), {dtype_of(result): result}
    for other in cases:
        if other is case or type(other.result) not in (Scalar, UnionMember):
            continue
        theirs, dtype = other.result, _payload_read(case, other)
        if [*map(dtype_of, operands)] == [*map(dtype_of, other.operands)]:
            # Python's result is NumPy's wherever it does not raise, but only it compares exactly.
            is_same = not is_comparison or len(set(map(dtype_of, operands))) == 1
            if is_same and kind.weak and not theirs.weak and theirs.dtype == kind.dtype:
                payloads[kind.dtype] = theirs
        elif dtype is None:
            continue
        elif is_comparison:
            # Comparing in the other dtype gives the same answer if the conversion loses nothing.
            if all(_is_exact(operand, dtype) for operand in operands) and not theirs.weak:
                payloads[kind.dtype] = theirs
        elif kind.weak and theirs.dtype == dtype != kind.dtype and _commutes(name, operands, dtype):
            # The other case has computed this result as it would be after conversion.
            payloads[dtype] = theirs
    return UnionMember(kind, payloads, bounds_of(result))


def _payload_read(case: Case, other: Case) -> DType | None:
    """The dtype of the payloads that the other case reads, if those hold this case's members."""
    pairs = [(a, b) for a, b in zip(case.operands, other.operands, strict=True) if a is not b]
    if not all(isinstance(each, UnionMember) for pair in pairs for each in pair):
        return None
    dtype: DType = pairs[0][1].dtype
    return dtype if all(b.dtype == dtype and dtype in a.payloads for a, b in pairs) else None


def _magnitude(number: Any) -> float:
    """A bound on a Python number's absolute value. Only an int or a zero has a finite one."""
    if kinds_of(number) == (PYTHON_INT,):
        return max(map(abs, bounds_of(number)))
    return 0 if constant_of(number) == 0 else np.inf


def _is_exact(number: Any, dtype: DType) -> bool:
    """Whether the dtype holds the number as it is."""
    if dtype_of(number) == dtype:
        return True
    if dtype.kind in "iu" and kinds_of(number) == (PYTHON_INT,):
        low, high = bounds_of(number)
        return bool(np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max)
    if dtype.kind != "f" or not is_weak(number):
        return False
    is_infinite = constant_of(number) in (np.inf, -np.inf)
    return bool(is_infinite or _magnitude(number) <= 2 ** np.finfo(dtype).nmant)


def _commutes(name: str, operands: Sequence[Any], dtype: DType) -> bool:
    """Whether converting the operands to the dtype first gives the converted result."""
    if dtype.kind in "iu":
        return name in _RING
    if name not in ("add", "subtract"):
        return False  # A product of floats may be -0.0, and one of ints may not.
    sizes = list(map(_magnitude, operands))
    # Adding a small int to a huge one rounds in float64 as the terms of any sum do.
    is_counting = dtype == FLOAT64 and all(kinds_of(n) == (PYTHON_INT,) for n in operands)
    return min(sizes) == 0 or (min(sizes) if is_counting else max(sizes)) <= _SMALL
