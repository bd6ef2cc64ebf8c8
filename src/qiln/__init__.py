"""A just-in-time compiler for plain Python and NumPy, compiled once for every array size."""

from qiln import numpy as numpy
from qiln.api.control import cond, for_loop, nounroll, switch, unroll, while_loop
from qiln.api.jit import disable_jit, jit
from qiln.api.programs import capture, evaluate
from qiln.ir import CompileError, PerformanceWarning, Program

__version__ = "0.1.0"

qjit = jit

__all__ = [
    "CompileError",
    "PerformanceWarning",
    "Program",
    "capture",
    "cond",
    "disable_jit",
    "evaluate",
    "for_loop",
    "jit",
    "nounroll",
    "qjit",
    "switch",
    "unroll",
    "while_loop",
]
