"""A just-in-time compiler for plain Python and NumPy, compiled once for every array size."""

from qiln import debug, lax
from qiln import numpy as numpy
from qiln.api.callbacks import ShapeDtypeStruct, pure_callback
from qiln.api.control import cond, for_loop, nounroll, switch, unroll, while_loop
from qiln.api.custom import checkpoint, custom_jvp, custom_vjp
from qiln.api.derivatives import grad, jvp, linear_transpose, linearize, value_and_grad, vjp
from qiln.api.jacobians import hessian, jacfwd, jacrev
from qiln.api.jit import disable_jit, jit
from qiln.api.programs import capture, evaluate
from qiln.api.refs import new_ref
from qiln.api.vectorize import vmap
from qiln.ir import CompileError, PerformanceWarning, Program

__version__ = "0.1.0"

qjit = jit
jacobian = jacrev

__all__ = [
    "CompileError",
    "PerformanceWarning",
    "Program",
    "ShapeDtypeStruct",
    "capture",
    "checkpoint",
    "cond",
    "custom_jvp",
    "custom_vjp",
    "debug",
    "disable_jit",
    "evaluate",
    "for_loop",
    "grad",
    "hessian",
    "jacfwd",
    "jacobian",
    "jacrev",
    "jit",
    "jvp",
    "lax",
    "linear_transpose",
    "linearize",
    "new_ref",
    "nounroll",
    "pure_callback",
    "qjit",
    "switch",
    "unroll",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
