"""The entry point `qiln.context`.

PennyLane loads it for each `adjoint` or `cond` in any program, so it stays light.
"""

from qiln.trace.core import active
from qiln.trace.values import RunningPlugin

__all__ = ["is_tracing"]


def is_tracing() -> bool:
    """False while PennyLane's own code runs, whose branches for compilers import JAX."""
    trace = active.get()
    plugin = None if trace is None else trace[RunningPlugin].plugin
    return plugin is not None and not plugin.has_control
