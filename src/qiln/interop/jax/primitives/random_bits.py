"""The primitives of `jax.random`, for its default generator, Threefry.

Only the hash is written here. JAX's own Python says how seeding, splitting and drawing use it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry_prng_impl as threefry

from qiln import ir, ops
from qiln.interop.jax.primitives.elementwise import converted
from qiln.interop.jax.primitives.table import Equation, rule
from qiln.ir import ONE, UINT64, ZERO, Const, Operand, identity_index
from qiln.numpy.base import new_array, spread
from qiln.trace.core import current

_WORD = np.dtype(np.uint32)
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


@rule("threefry2x32")
def _hash(equation: Equation, *words: Any) -> Any:
    """Threefry-2x32 with 20 rounds, from Salmon et al., "Parallel random numbers" (2011)."""

    def op(name: str, a: Operand, b: Operand | int) -> Operand:
        return ops.ufunc(current(), name, a, Const(b, _WORD) if isinstance(b, int) else b)

    shape = equation.type.shape
    *keys, a, b = (spread(w, _WORD, shape) if w.extents else w.read() for w in words)
    keys.append(op("bitwise_xor", op("bitwise_xor", *keys), _PARITY))
    a, b = op("add", a, keys[0]), op("add", b, keys[1])
    for group in range(1, 6):
        for turn in _ROTATIONS[(group - 1) % 2]:
            a = op("add", a, b)
            rotated = op("bitwise_or", op("left_shift", b, turn), op("right_shift", b, 32 - turn))
            b = op("bitwise_xor", a, rotated)
        a = op("add", a, keys[group % 3])
        b = op("add", b, op("add", keys[(group + 1) % 3], group))
    return a, b


@rule("iota_2x32_shape")
def _counters(equation: Equation) -> Any:
    """The high and the low word of each element's flat position."""
    shape = equation.type.shape
    position = ir.linear_offset(identity_index(len(shape)), ir.dense_strides(shape))
    counters: Any = new_array(ops.size(current(), position, shape))
    return counters >> 32, counters


def _words(keys: Any) -> Any:
    return converted(np.stack([keys >> 32, keys], axis=-1), _WORD)


def _keys(words: Any) -> Any:
    index, shape = identity_index(len(words.extents) - 1), words.extents[:-1]
    high, low = (converted(words.window((*index, k), shape), UINT64) for k in (ZERO, ONE))
    return (high << 32) | low


rule("random_unwrap")(lambda _, keys: _words(keys))
rule("random_wrap")(lambda _, words: _keys(words))
rule("random_clone")(lambda _, keys: keys)


def _for_each(equation: Equation, function: Callable[..., Any], *arrays: Any) -> Any:
    """Imports a function of the words of one key, or of one seed, for arrays of those."""
    avals, values, ranks = [], [], []
    for aval, array in zip(equation.avals, arrays, strict=True):
        is_key = not isinstance(aval.dtype, np.dtype)
        avals.append(jax.ShapeDtypeStruct((*aval.shape, 2), _WORD) if is_key else aval)
        values.append(_words(array) if is_key else array)
        ranks.append(len(aval.shape))
    shapes = [aval.shape for aval in equation.avals]

    def mapped(*operands: Any) -> Any:
        inner, batch = function, jnp.broadcast_shapes(*shapes)
        for _ in batch:
            inner = jax.vmap(inner)
        pairs = zip(operands, ranks, strict=True)
        return inner(*(jnp.broadcast_to(x, (*batch, *x.shape[rank:])) for x, rank in pairs))

    return equation.importer.inline(mapped, avals, values)[0]


@rule("random_seed")
def _seed(equation: Equation, seeds: Any) -> Any:
    return _keys(_for_each(equation, threefry.seed, seeds))


@rule("random_split")
def _split(equation: Equation, keys: Any) -> Any:
    return _keys(_for_each(equation, lambda key: threefry.split(key, equation["shape"]), keys))


@rule("random_fold_in")
def _fold_in(equation: Equation, keys: Any, data: Any) -> Any:
    return _keys(_for_each(equation, threefry.fold_in, keys, data))


@rule("random_bits")
def _bits(equation: Equation, keys: Any) -> Any:
    options = equation["bit_width"], equation["shape"]
    return _for_each(equation, lambda key: threefry.random_bits(key, *options), keys)
