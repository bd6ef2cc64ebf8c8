"""Imports a jaxpr into the trace, through one table with a rule for each primitive."""

from qiln.interop.jax.primitives import (
    control_flow,
    elementwise,
    indexing,
    linear_algebra,
    random_bits,
    reductions,
    shapes,
)
from qiln.interop.jax.primitives.shapes import reshaped
from qiln.interop.jax.primitives.table import RULES, Importer
