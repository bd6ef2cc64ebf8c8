"""The addresses of NumPy's own compiled routines: BLAS, ufunc loops, sorts and samplers.

Calling them gives NumPy's results to the bit, ties and random streams included.
"""

from __future__ import annotations

import ctypes
from functools import cache

import numpy as np

from qiln import ops
from qiln.ir import DType
from qiln.native.abi.cpython import capsule_pointer, function_address, permanent, word_at
from qiln.native.abi.record_types import words
from qiln.native.abi.records import Blas

_BLAS_SPELLINGS = {
    "scipy_{}_64_": 2**63 - 1,
    "{}_64_": 2**63 - 1,
    "{}$NEWLAPACK$ILP64": 2**63 - 1,
    "scipy_{}_": 2**31 - 1,
    "{}_": 2**31 - 1,
}
"""How builds of BLAS name a routine, and the largest size that each takes."""
_BLAS_NAMES = ("gemm", "gemv", "syrk")
_SAMPLERS = {
    "random": "random_standard_uniform_fill",
    "standard_normal": "random_standard_normal_fill",
    "standard_exponential": "random_standard_exponential_fill",
    "integers": "random_bounded_uint64_fill",
}
_GET_ARRAY_FUNCTIONS = 365
_SORTS, _ARGSORTS, _STABLE = 33, 36, 2
"""Words into `PyArray_ArrFuncs`."""
_CORE = np._core._multiarray_umath  # type: ignore[attr-defined]


def _expect(holds: object, what: str) -> None:
    if not holds:
        raise RuntimeError(f"qiln does not support the {what} of NumPy {np.__version__}")


def api(number: int) -> int:
    """An entry of NumPy's C API."""
    return word_at(capsule_pointer(_CORE._ARRAY_API, None), number)


@cache
def blas(dtype: DType) -> int | None:
    """A `Blas` record for the library that NumPy itself uses, if it has one."""
    # Looking a symbol up in NumPy's extension also searches the libraries that it has loaded.
    library = ctypes.CDLL(_CORE.__file__)
    letter = {"f": "s", "d": "d", "F": "c", "D": "z"}[dtype.char]
    for spelling, largest in _BLAS_SPELLINGS.items():
        found = [getattr(library, spelling.format(letter + name), None) for name in _BLAS_NAMES]
        if all(found):
            routines = dict(zip(_BLAS_NAMES, map(function_address, found), strict=True))
            one, zero = (permanent(dtype.type(number).tobytes()) for number in (1, 0))
            record = Blas.pack(**routines, one=one, zero=zero, largest=largest)
            return permanent(words(record))
    return None


@cache
def ufunc_loop(op: ops.UfuncLoop) -> int:
    """The loop's function and its data, from the ufunc's public struct."""
    ufunc, fields = op.function, id(op.function) + object.__basicsize__
    counts = list((ctypes.c_int32 * 3).from_address(fields))
    _expect(counts == [ufunc.nin, ufunc.nout, ufunc.nargs], "ufuncs")
    number, functions, data = ufunc.types.index(op.types), word_at(fields, 2), word_at(fields, 3)
    _expect(word_at(functions, number), f"{op.ufunc} loop")
    return permanent(words([word_at(functions, number), data and word_at(data, number)]))


@cache
def sort(op: ops.Sort, dtype: DType) -> int:
    """The function that sorts one row, or that sorts its positions."""
    table = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(api(_GET_ARRAY_FUNCTIONS))(dtype)
    function = word_at(table, (_ARGSORTS if op.indirect else _SORTS) + _STABLE * op.stable)
    _expect(function, "sorts")
    return function


@cache
def sampler(method: str) -> int:
    """The sampler, and then the functions of PCG64's `bitgen_t`."""
    generator = np.random.default_rng(1)
    # This leaves half of a 64-bit draw in the state, so that the check below sees those fields.
    generator.integers(5)
    bitgen = generator.bit_generator.ctypes.bit_generator.value
    inner = word_at(bitgen, 0)
    half, has_half = divmod(word_at(inner, 1), 2**32)
    seen = [*(word_at(word_at(inner, 0), k) for k in range(4)), has_half, half]
    _expect(seen == list(map(int, ops.generator_words(generator))), "random generator")
    library = ctypes.CDLL(np.random._generator.__file__)
    functions = [word_at(bitgen, k) for k in range(1, 5)]
    return permanent(words([function_address(getattr(library, _SAMPLERS[method])), *functions]))


@cache
def draws_are_known() -> bool:
    """Whether NumPy makes single floats and integers as `llvm/pcg.py` does. It promises neither."""
    generator = np.random.default_rng(1)
    low, high, step_low, step_high, *_ = map(int, ops.generator_words(generator))
    state, stream = low | high << 64, []
    for _ in range(2):
        state = (state * ops.PCG_MULTIPLIER + (step_low | step_high << 64)) % 2**128
        mixed = (state ^ state >> 64) % 2**64
        stream.append(((mixed | mixed << 64) >> (state >> 122)) % 2**64)
    halves, span = divmod(stream[0], 2**32)[::-1], 1_000_003
    expected = halves[0] * span >> 32, (stream[1] >> 11) / 2**53, halves[1] * span >> 32
    drawn = int(generator.integers(span)), generator.random(), int(generator.integers(span))
    return drawn == expected
