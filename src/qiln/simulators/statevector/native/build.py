"""Builds the simulator for one dtype, or loads it from the disk cache."""

from __future__ import annotations

import struct
from functools import cache

import numpy as np

from qiln.ir import DType, Node
from qiln.native.cpu import LibraryCall
from qiln.native.llvm import Effort, Library, Source, engine, vector_math
from qiln.ops.quantum import gates
from qiln.simulators.statevector.native.layout import DIAGONAL, EXCHANGE, GENERAL

PREFIX = "qiln.simulator."
_ROUTINES = (
    *("evolve", "propagate", "derivative", "pullback"),
    *("paulis_values", "paulis_sum", "basis_values", "basis_sum"),
)
_IMPORTS = (
    *(f"qiln.{f}" for f in ("launch", "stops", "following")),
    *(f"qiln.{f}" for f in ("obtain", "obtain_zeros", "discard", "scratch")),
    *(f"{vector_math.PREFIX}{f}.float64.1" for f in ("sin", "cos")),
)


def symbol(dtype: DType, routine: str) -> str:
    return f"{PREFIX}{dtype.name}.{routine}"


def _core(core: gates.Core) -> bytes:
    sample = core.at(1.0)
    pattern = GENERAL if sample[0, 1] else DIAGONAL
    pattern = EXCHANGE if np.array_equal(sample, gates.CORES["X"].matrix) else pattern
    return (
        struct.pack("=dq", core.frequency, pattern)
        + np.array([*core.series, core.generator]).tobytes()
    )


def _text(dtype: DType) -> str:
    from qiln.native.language import compiler  # Needed only when the cache is cold.
    from qiln.simulators.statevector.native import (
        amplitudes,
        blocking,
        evolution,
        expectations,
        fusion,
    )

    lanes = engine().vector_bytes // dtype.itemsize
    dialect = compiler.Dialect(symbol(dtype, ""), dtype, lanes, [amplitudes])
    return compiler.translate([evolution, amplitudes, expectations, blocking, fusion], dialect)


@cache
def _library(dtype: DType) -> Library:
    return Library(
        symbol(dtype, ""),
        lambda: Source(_text(dtype), Effort.OPTIMISED),
        [symbol(dtype, name) for name in _ROUTINES],
        _IMPORTS,
        {"qiln.cores": b"".join(map(_core, gates.CORES.values()))},
        f"qiln: building the {dtype} simulator for this machine, once",
    )


def call(node: Node, routine: str, in_place: int) -> LibraryCall:
    """The call of a routine, in the library for the dtype of the node's state."""
    state = next(v for v in (*node.results, *node.operands) if v.dtype.kind == "c")
    return LibraryCall(_library(state.dtype), symbol(state.dtype, routine), in_place, state)
