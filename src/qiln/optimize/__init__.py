"""Passes from `Program` to `Program`. Each keeps the program's results."""

from qiln.optimize.bufferize import bufferize
from qiln.optimize.dead_code import drop_bookkeeping, eliminate_dead_code
from qiln.optimize.flags import settle_flags
from qiln.optimize.fuse import fuse
from qiln.optimize.lower import expand_products, lower, resolve_platform, without_ownership
from qiln.optimize.masks import select_under_masks
from qiln.optimize.powers import expand_powers
from qiln.optimize.scalars import scalarize
from qiln.optimize.shifts import join_shifted_sums
from qiln.optimize.simplify import simplify

__all__ = [
    "bufferize",
    "drop_bookkeeping",
    "eliminate_dead_code",
    "expand_powers",
    "expand_products",
    "fuse",
    "join_shifted_sums",
    "lower",
    "resolve_platform",
    "scalarize",
    "select_under_masks",
    "settle_flags",
    "simplify",
    "without_ownership",
]
