"""The entry point `qiln.context`.

PennyLane loads it for each `adjoint` or `cond` in any program, so it stays light.
"""

from qiln.trace.core import active

__all__ = ["is_tracing"]


def is_tracing() -> bool:
    """False while PennyLane's own code runs, whose branches for compilers import JAX."""
    trace = active.get()
    return trace is not None and trace.guest is not None and not trace.guest.has_control
