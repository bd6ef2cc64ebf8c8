"""The entry point `qiln.context`.

PennyLane loads it for each `adjoint` or `cond` in any program, so it stays light.
"""

from qiln.trace.core import active
from qiln.trace.values import running_plugin

__all__ = ["is_tracing"]


def is_tracing() -> bool:
    """False while PennyLane's own code runs, whose branches for compilers import JAX."""
    plugin = None if active.get() is None else running_plugin()
    return plugin is not None and not plugin.has_control
