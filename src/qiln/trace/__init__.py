"""From a Python function to a program: an interpreter that records what must wait."""

from qiln.trace.entry import Argument, Traced, trace_call, users_part
