"""Builds the simulator for one dtype, or loads it from the disk cache."""

from __future__ import annotations

import struct
from collections.abc import Callable

import numpy as np

from qiln.ir import DType
from qiln.native.abi import permanent
from qiln.native.llvm import Effort, Source, engine, object_code, vector_math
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


def load(wanted: str, address: Callable[[str], int | None]) -> dict[str, int]:
    """The addresses of all the routines for the dtype of one. `address` finds what they import."""
    dtype = np.dtype(wanted.removeprefix(PREFIX).partition(".")[0])
    notice = f"qiln: building the {dtype} simulator for this machine, once"
    code = object_code(symbol(dtype, ""), lambda: Source(_text(dtype), Effort.OPTIMISED), notice)
    imports = {name: address(name) or 0 for name in _IMPORTS}
    imports["qiln.cores"] = permanent(b"".join(map(_core, gates.CORES.values())))
    return engine().link_for_good(code, imports, [symbol(dtype, name) for name in _ROUTINES])
