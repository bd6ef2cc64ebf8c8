"""Random generators that both compiled code and Python draw from.

The program holds a generator's state in registers. Before Python runs, it stores that state into
the generator's own memory, and afterwards it loads it again, so both sides continue one stream.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import UINT64, Shape, Size, Type, Var
from qiln.trace.core import Source, as_operand, current, wrap
from qiln.trace.python.escape import Handover
from qiln.trace.python.thunks import unpacked_results
from qiln.trace.values import Apply, Variable

_STATE = Type(UINT64, (Size.of(4),)), Type(np.dtype(np.uint32), (Size.of(2),))
"""A PCG64's four words, and its flag and 32 spare bits."""


def _state_arrays(generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """At run time, views of the generator's own memory, with the types in `_STATE`."""
    # NumPy's struct starts with a pointer to the four words, and the other two follow that.
    address: Any = generator.bit_generator.ctypes.state_address
    inner = ctypes.c_uint64.from_address(address).value
    words, spare = (
        np.asarray((kind * count).from_address(place))
        for kind, count, place in ((ctypes.c_uint64, 4, inner), (ctypes.c_uint32, 2, address + 8))
    )
    if [*words, *spare] != list(ops.generator_words(generator)):
        raise RuntimeError(f"qiln does not support the random generator of NumPy {np.__version__}")
    return words, spare


@cache
def lock_is_reentrant() -> bool:
    """Whether a generator's lock is, as in recent versions of NumPy."""
    return isinstance(np.random.PCG64(0).lock, type(threading.RLock()))


class SharedGenerator:
    """`backing` is Python's generator, and `words` is its state as the program holds it.

    One from outside has a `source`, and the `first` words that it starts with.
    """

    def __init__(
        self, backing: Var, words: Variable, source: Source | None = None, first: Any = ()
    ) -> None:
        self.backing, self.words, self.source, self.first = backing, words, source, first

    @cached_property
    def _arrays(self) -> dict[Var, Type]:
        """Python's own copy of the words. Setting them through Python would take microseconds."""
        trace, handover = current(), Handover()
        with trace.at(trace.root):
            made = Apply(_state_arrays, handover.leaf(self.backing))
            results = unpacked_results(made, [object] * len(_STATE))
            return dict(zip(handover.host("sharing a generator", [], results), _STATE, strict=True))

    def _places(self) -> list[tuple[Var, Shape]]:
        """The array and the index of each word."""
        lengths = {array: type.shape[0].constant or 0 for array, type in self._arrays.items()}
        return [(array, (Size.of(k),)) for array in lengths for k in range(lengths[array])]

    def store(self) -> None:
        trace = current()
        for (array, index), word in zip(self._places(), self.words.value, strict=True):
            value = ops.convert(trace, as_operand(word, UINT64), self._arrays[array].dtype)
            ops.store(trace, array, index, value, strided=False)

    def load(self) -> None:
        trace = current()
        loaded = {
            array: ops.load(trace, array, type, False) for array, type in self._arrays.items()
        }
        words = (ops.view(trace, loaded[array], index) for array, index in self._places())
        self.words.assign(tuple(wrap(ops.convert(trace, word, UINT64)) for word in words))


def generator_steps(handover: Handover, generators: Sequence[SharedGenerator]) -> list[Any]:
    """The recipes that give Python's generators the program's state."""
    steps = []
    for each in generators:
        backing, words = handover.leaf(each.backing), handover.recipe(each.words.value)
        steps.append(Apply(ops.set_generator_words, backing, words))
    return steps
