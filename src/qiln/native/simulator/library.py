"""Builds the simulator for one dtype, or loads it from the disk cache."""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from qiln.ir import DType
from qiln.native import cache as disk
from qiln.native import vector_math
from qiln.native.engine import Effort, Source, engine
from qiln.native.foreign import permanent
from qiln.native.simulator.primitives import DIAGONAL, EXCHANGE, GENERAL
from qiln.ops import gates

PREFIX = "qiln.simulator."
_ROUTINES = (
    *("evolve", "propagate", "derivative", "pullback"),
    *("paulis_values", "paulis_sum", "basis_values", "basis_sum"),
)
_IMPORTS = (
    *(f"qiln.{f}" for f in ("launch", "stops", "following", "obtain", "obtain_zeros", "discard")),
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
    from qiln.native import systems  # Needed only when the cache is cold.
    from qiln.native.simulator import circuits, kernels, observables, passes, steps

    lanes = engine().vector_bytes // dtype.itemsize
    dialect = systems.Dialect(symbol(dtype, ""), dtype, lanes, [kernels])
    return systems.translate([circuits, kernels, observables, passes, steps], dialect)


def load(wanted: str, address: Callable[[str], int | None]) -> dict[str, int]:
    """The addresses of all the routines for the dtype of one. `address` finds what they import."""
    dtype, here = np.dtype(wanted.removeprefix(PREFIX).partition(".")[0]), Path(__file__).parent
    files = [*here.glob("*.py"), Path(gates.__file__), here.parent / "runtime/threads.py"]
    files += [
        here.parent / f"{name}.py"
        for name in ("systems", "waves", "lanes", "records", "code", "engine")
    ]
    key = engine().key(dtype.name, *(file.read_text("utf-8") for file in sorted(files)))
    if (code := disk.read(key)) is None:
        print(f"qiln: building the {dtype} simulator for this machine, once", file=sys.stderr)
        disk.write(key, code := engine().compile(Source(_text(dtype), Effort.OPTIMISED)))
    imports = {name: address(name) or 0 for name in _IMPORTS}
    imports["qiln.cores"] = permanent(b"".join(map(_core, gates.CORES.values())))
    return engine().link_for_good(code, imports, [symbol(dtype, name) for name in _ROUTINES])
