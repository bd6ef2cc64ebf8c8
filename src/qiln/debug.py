"""Ways to look inside compiled code, and at what the compiler makes of it."""

from qiln.api.callbacks import callback
from qiln.api.callbacks import debug_print as print
from qiln.api.stages import get_compilation_stage, replace_ir

__all__ = ["callback", "get_compilation_stage", "print", "replace_ir"]
