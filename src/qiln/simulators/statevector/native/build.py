"""Describes the simulator's library for one dtype, which the back end builds or loads from disk."""

from __future__ import annotations

import importlib
import struct
from functools import cache

import numpy as np

from qiln.ir import DType, Node
from qiln.native.cpu import LibraryCall
from qiln.native.llvm import Effort, Library, Source, engine, vector_math
from qiln.ops import gates
from qiln.simulators.statevector.native.layout import Pattern

_FILES = "evolution", "amplitudes", "expectations", "dispatch", "blocking", "fusion"
_ROUTINES = (
    *("evolve", "propagate", "derivative", "pullback"),
    *("paulis_values", "paulis_sum", "basis_values", "basis_sum"),
)
_IMPORTS = (
    *(f"qiln.{f}" for f in ("launch", "stops", "next_array")),
    *(f"qiln.{f}" for f in ("raw_malloc", "raw_calloc", "raw_free", "scratch")),
    *(f"{vector_math.PREFIX}{f}.float64.1" for f in ("sin", "cos")),
)


def _prefix(dtype: DType) -> str:
    return f"qiln.simulator.{dtype.name}."


def _packed(core: gates.Core) -> bytes:
    """The bytes of its `layout.Core`."""
    sample = core.at(1.0)
    pattern = Pattern.GENERAL if sample[0, 1] else Pattern.DIAGONAL
    if np.array_equal(sample, gates.CORES["X"].matrix):
        pattern = Pattern.EXCHANGE
    matrices = np.array([*core.series, core.generator])
    return struct.pack("=dq", core.frequency, pattern) + matrices.tobytes()


def source(dtype: DType, vector_bytes: int) -> Source:
    from qiln.native.language import Dialect, translate  # Needed only when the cache is cold.

    files = {name: importlib.import_module(f"{__package__}.{name}") for name in _FILES}
    dialect = Dialect(_prefix(dtype), dtype, vector_bytes // dtype.itemsize, [files["amplitudes"]])
    return Source(translate(list(files.values()), dialect), Effort.OPTIMISED)


@cache
def _library(dtype: DType) -> Library:
    return Library(
        _prefix(dtype),
        lambda: source(dtype, engine().vector_bytes),
        [_prefix(dtype) + name for name in _ROUTINES],
        _IMPORTS,
        {"qiln.cores": b"".join(map(_packed, gates.CORES.values()))},
        f"qiln: building the {dtype} simulator for this machine, once",
    )


def library_call(node: Node, routine: str) -> LibraryCall:
    """The call of a routine, in the library for the dtype of the node's state."""
    state = next(v for v in (*node.results, *node.operands) if v.dtype.kind == "c")
    return LibraryCall(_library(state.dtype), _prefix(state.dtype) + routine, state)
