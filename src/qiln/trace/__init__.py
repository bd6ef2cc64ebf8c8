"""From a Python function to a program: an interpreter that records what must wait."""

from qiln.trace import containers  # noqa: F401
from qiln.trace.context import Options, active
from qiln.trace.inputs import History
from qiln.trace.limits import Limits
from qiln.trace.program import Argument, Traced, trace_call, users_part
from qiln.trace.protocols import Inlined

__all__ = [
    "Argument",
    "History",
    "Inlined",
    "Limits",
    "Options",
    "Traced",
    "active",
    "trace_call",
    "users_part",
]
