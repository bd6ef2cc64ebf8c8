"""The primitives that move elements by a fixed pattern. Most of them are views."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from qiln import ops
from qiln.interop.jax.primitives.table import Equation, rule
from qiln.ir import ONE, ZERO, Operand, Shape, Size, identity_index
from qiln.numpy.base import new_array
from qiln.trace.core import Array, current


def reshaped(x: Any, shape: Sequence[Size]) -> Any:
    """The elements in another shape, which is known to hold as many."""
    trace, shape = current(), tuple(shape)
    if [n for n in x.extents if n != 1] != [n for n in shape if n != 1]:
        if x.extents and shape:
            return new_array(ops.reshape(trace, x.read(), shape))
        return x.window((ZERO,) * len(x.extents), shape)
    # Adding or dropping axes of length 1 is a view, which fuses with its neighbours.
    axes = (axis for axis, n in zip(identity_index(len(shape)), shape, strict=True) if n != 1)
    return x.window(tuple(ZERO if n == 1 else next(axes) for n in x.extents), shape)


def broadcast(x: Array, axes: Sequence[int], shape: Shape) -> Array:
    """A view in which axis `k` of the array is `axes[k]`."""
    index = identity_index(len(shape))
    pairs = zip(x.extents, axes, strict=True)
    return x.window(tuple(ZERO if n == 1 else index[k] for n, k in pairs), shape)


@rule("broadcast_in_dim")
def _broadcast(equation: Equation, x: Array) -> Any:
    return broadcast(x, equation["broadcast_dimensions"], equation.type.shape)


@rule("reshape", "squeeze")
def _reshape(equation: Equation, x: Any) -> Any:
    if equation.name == "reshape" and equation["dimensions"] is not None:
        x = np.transpose(x, equation["dimensions"])
    return reshaped(x, equation.type.shape)


@rule("transpose")
def _transpose(equation: Equation, x: Array) -> Any:
    return np.transpose(x, equation["permutation"])


@rule("rev")
def _reverse(equation: Equation, x: Array) -> Any:
    return np.flip(x, tuple(equation["dimensions"]))


@rule("iota")
def _iota(equation: Equation) -> Any:
    shape = equation.type.shape
    return ops.size(current(), identity_index(len(shape))[equation["dimension"]], shape)


@rule("slice")
def _slice(equation: Equation, x: Array) -> Any:
    rank = len(x.extents)
    starts, steps = (
        equation.sizes(equation[n] or [1] * rank) for n in ("start_indices", "strides")
    )
    parts = zip(starts, steps, identity_index(rank), strict=True)
    return x.window(tuple(start + step * axis for start, step, axis in parts), equation.type.shape)


@rule("split")
def _split(equation: Equation, x: Array) -> Any:
    pieces, index, k = [], list(identity_index(len(x.extents))), equation["axis"]
    for _, shape in equation.types:
        pieces.append(x.window(tuple(index), shape))
        index[k] += shape[k]
    return pieces


@rule("unstack")
def _unstack(equation: Equation, x: Array) -> Any:
    k, index = equation["axis"], identity_index(len(x.extents) - 1)
    types = enumerate(equation.types)
    return [x.window((*index[:k], Size.of(n), *index[k:]), shape) for n, (_, shape) in types]


@rule("concatenate")
def _concatenate(equation: Equation, *arrays: Array) -> Any:
    return ops.concatenate(current(), [x.read() for x in arrays], equation["dimension"])


@rule("stack")
def _stack(equation: Equation, *arrays: Array) -> Any:
    k, shape = equation["axis"], arrays[0].extents
    rows = [reshaped(x, (*shape[:k], ONE, *shape[k:])).read() for x in arrays]
    return ops.concatenate(current(), rows, k)


@rule("tile")
def _tile(equation: Equation, x: Array) -> Any:
    shape = tuple(itertools.chain(*zip(equation.sizes(equation["reps"]), x.extents, strict=True)))
    return reshaped(broadcast(x, range(1, len(shape), 2), shape), equation.type.shape)


def padded(x: Array, filler: Operand, amounts: Sequence[Shape]) -> Array:
    """`amounts` has the padding before, after and between the elements of each axis."""
    trace, facts = current(), current().facts
    index, whole, kept, shape = [], [], [], []
    axes = zip(x.extents, identity_index(len(x.extents)), amounts, strict=True)
    for length, axis, (before, after, between) in axes:
        spread = length + facts.clamp(length - 1) * between
        # A negative amount cuts elements off, which is done afterwards.
        index.append(facts.clamp(before) + axis * (between + 1))
        whole.append(facts.clamp(before) + spread + facts.clamp(after))
        kept.append(facts.clamp(-before) + axis)
        shape.append(before + spread + after)
    if tuple(whole) != x.extents:
        x = new_array(
            ops.update(trace, ops.full(trace, filler, tuple(whole)), tuple(index), x.read())
        )
    return x.window(tuple(kept), tuple(shape))


@rule("pad")
def _pad(equation: Equation, x: Array, filler: Array) -> Any:
    return padded(x, filler.read(), list(map(equation.sizes, equation["padding_config"])))
