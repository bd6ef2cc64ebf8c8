"""Passes from `Program` to `Program`. Each keeps the program's results."""

from qiln.optimize.lower import resolve_platform, without_ownership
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
