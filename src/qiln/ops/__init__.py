"""The ops of the IR. Each class holds all of its rules, and a function beside it emits it."""

from qiln.ops.arrange import Concatenate, Nonzero, Resize, Scatter, concatenate, nonzero, scatter
from qiln.ops.base import (
    Batch,
    Batchable,
    Composite,
    Cotangents,
    Differentiable,
    Elements,
    Fusible,
    Linear,
    Tangent,
    Tangents,
)
from qiln.ops.carries import Carries
from qiln.ops.checks import Check, Checked, CheckIndex, check, check_index, checked, checked_cast
from qiln.ops.control import Branch, Loop, branch, for_each, for_range, instantiate, verify_binding
from qiln.ops.create import Constant, Empty, SizeOf, constant, define, empty, size
from qiln.ops.differentiation import (
    NO_FORWARD_MODE,
    Barrier,
    Checkpoint,
    Custom,
    CustomLinear,
    StopGradient,
)
from qiln.ops.elementwise import (
    UFUNCS,
    Convert,
    Copy,
    Elementwise,
    Select,
    Ufunc,
    convert,
    copy,
    full,
    select,
    ufunc,
    zeros,
)
from qiln.ops.external import (
    GENERATOR_WORDS,
    Draw,
    Host,
    Sort,
    UfuncLoop,
    emit_several,
    generator_words,
    host,
    set_generator_words,
)
from qiln.ops.indexing import (
    Cast,
    Gather,
    Reshape,
    Update,
    View,
    cast,
    gather,
    is_whole,
    reshape,
    update,
    view,
)
from qiln.ops.kernel import INTO, NEW, Kernel, Output, kernel_node
from qiln.ops.linear_algebra import Factors
from qiln.ops.memory import Clone, Own, Release, Share, Transfer
from qiln.ops.partials import PARTIALS
from qiln.ops.platforms import CPU, Platform
from qiln.ops.products import MatMul, matmul, multiply_and_sum
from qiln.ops.recursion import TOO_DEEP, Call, Recur, Recursion
from qiln.ops.reductions import (
    REDUCERS,
    Accumulate,
    Reduce,
    accumulate,
    flip,
    identity,
    reduce,
    without,
)
from qiln.ops.storage import is_alias, keeps_order, strided_values, targets, uncast
from qiln.ops.terms import Term

__all__ = [
    "CPU", "GENERATOR_WORDS", "INTO", "NEW", "NO_FORWARD_MODE", "PARTIALS", "REDUCERS", "TOO_DEEP",
    "UFUNCS", "Accumulate", "Barrier", "Batch", "Batchable", "Branch", "Call", "Carries", "Cast",
    "Check", "CheckIndex", "Checked", "Checkpoint", "Clone", "Composite", "Concatenate", "Constant",
    "Convert", "Copy", "Cotangents", "Custom", "CustomLinear", "Differentiable", "Draw", "Elements",
    "Elementwise", "Empty", "Factors", "Fusible", "Gather", "Host", "Kernel", "Linear", "Loop",
    "MatMul", "Nonzero", "Output", "Own", "Platform", "Recur", "Recursion", "Reduce", "Release",
    "Reshape", "Resize", "Scatter", "Select", "Share", "SizeOf", "Sort", "StopGradient", "Tangent",
    "Tangents", "Term", "Transfer", "Ufunc", "UfuncLoop", "Update", "View", "accumulate", "branch",
    "cast", "check", "check_index", "checked", "checked_cast", "concatenate", "constant", "convert",
    "copy", "define", "emit_several", "empty", "flip", "for_each", "for_range", "full", "gather",
    "generator_words", "host", "identity", "instantiate", "is_alias", "is_whole", "keeps_order",
    "kernel_node", "matmul", "multiply_and_sum", "nonzero", "reduce", "reshape", "scatter",
    "select", "set_generator_words", "size", "strided_values", "targets", "ufunc", "uncast",
    "update", "verify_binding", "view", "without", "zeros",
]  # fmt: skip
