"""JAX's functional control flow. Outside a compiled function, each is plain Python."""

from qiln.api.autodiff import stop_gradient
from qiln.api.lax import cond, fori_loop, platform_dependent, scan, select, switch, while_loop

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
