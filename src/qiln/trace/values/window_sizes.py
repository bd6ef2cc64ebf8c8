"""Converts between an array's index into its storage and the plain sizes that describe it.

An index such as `2*$0 + k` has a start and one step for each axis of the window. Those can be
carried through a loop or stored in a table, which the index itself cannot.
"""

from __future__ import annotations

from collections.abc import Sequence

from qiln.ir import Shape, Size, axis, dense_strides, identity_index, linear_offset


def window_numbers(position: Shape, rank: int) -> list[Size]:
    """For each index in `position`, its start and then its step along each of `rank` axes."""
    numbers: list[Size] = []
    for size in position:
        steps = [size.coefficient(axis(k)) for k in range(rank)]
        numbers += [size - linear_offset(identity_index(rank), steps), *steps]
    return numbers


def position_from(numbers: Sequence[Size], rank: int) -> Shape:
    """The inverse of `window_numbers`."""
    rows = (numbers[k : k + rank + 1] for k in range(0, len(numbers), rank + 1))
    return tuple(start + linear_offset(identity_index(rank), steps) for start, *steps in rows)


def packed_index(start: Size, shape: Shape) -> Shape:
    """The index into a vector that holds an array of this shape in C order, from `start` on."""
    return (start + linear_offset(identity_index(len(shape)), dense_strides(shape)),)
