"""Ways to look inside compiled code, and at what the compiler makes of it."""

from qiln.api.control import callback
from qiln.api.control import debug_print as print
from qiln.api.jit import get_compilation_stage, replace_ir

__all__ = ["callback", "get_compilation_stage", "print", "replace_ir"]
