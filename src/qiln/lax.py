"""JAX's collectives, and its control flow, which is plain Python outside a compiled function."""

from qiln.api.autodiff import stop_gradient
from qiln.api.lax import (
    associative_scan,
    cond,
    fori_loop,
    map,
    platform_dependent,
    scan,
    select,
    switch,
    while_loop,
)
from qiln.api.vmap import all_gather, axis_index, axis_size, pmax, pmean, pmin, psum

__all__ = [
    "all_gather",
    "associative_scan",
    "axis_index",
    "axis_size",
    "cond",
    "fori_loop",
    "map",
    "platform_dependent",
    "pmax",
    "pmean",
    "pmin",
    "psum",
    "scan",
    "select",
    "stop_gradient",
    "switch",
    "while_loop",
]
