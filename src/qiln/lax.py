"""JAX's functional control flow. Outside a compiled function, each is plain Python."""

from qiln.api.conditionals import cond, platform_dependent, select, switch
from qiln.api.derivatives import stop_gradient
from qiln.api.loops import fori_loop, scan, while_loop

__all__ = [
    "cond",
    "fori_loop",
    "platform_dependent",
    "scan",
    "select",
    "stop_gradient",
    "switch",
    "while_loop",
]
