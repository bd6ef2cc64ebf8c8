"""Passes from `Program` to `Program`. Each keeps the program's results."""

from qiln.optimize.array import (
    expand_powers,
    fuse,
    join_shifted_sums,
    scalarize,
    select_under_masks,
)
from qiln.optimize.circuits import peephole
from qiln.optimize.core import drop_bookkeeping, eliminate_dead_code, simplify
from qiln.optimize.loops import settle_flags
from qiln.optimize.lower import expand_products, lower, resolve_platform, without_ownership
from qiln.optimize.memory import bufferize
from qiln.optimize.pipeline import (
    PASSES,
    Pipeline,
    Pipelines,
    Stage,
    circuit_passes,
    default_pipelines,
    require_same_interface,
    resolved,
    stages,
    with_passes_applied,
)
