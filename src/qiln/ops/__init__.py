"""The ops of the IR. Each class holds all of its rules, and a function beside it emits it."""

from qiln.ops import gates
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
from qiln.ops.checks import (
    PYTHON_INTEGER,
    Check,
    Checked,
    CheckIndex,
    check,
    check_index,
    checked,
    checked_cast,
)
from qiln.ops.circuits import Gate, Measure, Modified, Parts, Quantum, Queue, Request
from qiln.ops.control import (
    Branch,
    Loop,
    Scoped,
    branch,
    for_each,
    for_range,
    in_order,
    instantiate,
    verify_binding,
)
from qiln.ops.create import Constant, Empty, SizeOf, constant, define, empty, size
from qiln.ops.differentiation import (
    NO_FORWARD_MODE,
    Barrier,
    Checkpoint,
    Custom,
    CustomLinear,
    Forbidden,
    StopGradient,
    checkpointed,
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
    Sort,
    UfuncLoop,
    emit_several,
    generator_words,
    set_generator_words,
)
from qiln.ops.growing import Growing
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
from qiln.ops.jobs import Collapse, Job, Observe, observe
from qiln.ops.kernel import INTO, NEW, Kernel, Output, kernel_node
from qiln.ops.linear_algebra import Factors
from qiln.ops.memory import Clone, Own, Release, Share, Transfer
from qiln.ops.partials import PARTIALS
from qiln.ops.platforms import CPU, Platform
from qiln.ops.products import MatMul, matmul, multiply_and_sum
from qiln.ops.python import Host, host
from qiln.ops.queueing import Circuit
from qiln.ops.recursion import TOO_DEEP, Call, Recur, Recursion, outer_calls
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
from qiln.ops.row_counts import check_count, has_matrix, row_count
from qiln.ops.shared import HOME_CHANGED, READ_ONLY, Access, Borrow, Load, Probe, Store, load, store
from qiln.ops.simulation import (
    BASIS,
    PAULIS,
    Bilinear,
    Combined,
    Derivative,
    Evolve,
    Propagate,
    Pullback,
    Routine,
    Simulator,
    Values,
    combined,
    evolve,
    values,
)
from qiln.ops.storage import (
    is_alias,
    is_counted,
    keeps_order,
    loaded_arrays,
    strided_values,
    targets,
    uncast,
)
from qiln.ops.table import make_op, table
from qiln.ops.terms import Term

__all__ = [
    "BASIS", "CPU", "GENERATOR_WORDS", "HOME_CHANGED", "INTO", "NEW", "NO_FORWARD_MODE", "PARTIALS",
    "PAULIS", "PYTHON_INTEGER", "READ_ONLY", "REDUCERS", "TOO_DEEP", "UFUNCS", "Access",
    "Accumulate", "Barrier", "Batch", "Batchable", "Bilinear", "Borrow", "Branch", "Call",
    "Carries", "Cast", "Check", "CheckIndex", "Checked", "Checkpoint", "Circuit", "Clone",
    "Collapse", "Combined", "Composite", "Concatenate", "Constant", "Convert", "Copy", "Cotangents",
    "Custom", "CustomLinear", "Derivative", "Differentiable", "Draw", "Elements", "Elementwise",
    "Empty", "Evolve", "Factors", "Forbidden", "Fusible", "Gate", "Gather", "Growing", "Host",
    "Job", "Kernel", "Linear", "Load", "Loop", "MatMul", "Measure", "Modified", "Nonzero",
    "Observe", "Output", "Own", "Parts", "Platform", "Probe", "Propagate", "Pullback", "Quantum",
    "Queue", "Recur", "Recursion", "Reduce", "Release", "Request", "Reshape", "Resize", "Routine",
    "Scatter", "Scoped", "Select", "Share", "Simulator", "SizeOf", "Sort", "StopGradient", "Store",
    "Tangent", "Tangents", "Term", "Transfer", "Ufunc", "UfuncLoop", "Update", "Values", "View",
    "accumulate", "branch", "cast", "check", "check_count", "check_index", "checked",
    "checked_cast", "checkpointed", "combined", "concatenate", "constant", "convert", "copy",
    "define", "emit_several", "empty", "evolve", "flip", "for_each", "for_range", "full", "gates",
    "gather", "generator_words", "has_matrix", "host", "identity", "in_order", "instantiate",
    "is_alias", "is_counted", "is_whole", "keeps_order", "kernel_node", "load", "loaded_arrays",
    "make_op", "matmul", "multiply_and_sum", "nonzero", "observe", "outer_calls", "reduce",
    "reshape", "row_count", "scatter", "select", "set_generator_words", "size", "store",
    "strided_values", "table", "targets", "ufunc", "uncast", "update", "values", "verify_binding",
    "view", "without", "zeros",
]  # fmt: skip
