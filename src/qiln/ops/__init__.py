"""The ops of the IR. Each class holds all of its rules, and a function beside it emits it."""

from qiln.ops.arrange import Concatenate, Nonzero, Scatter, concatenate, nonzero, scatter
from qiln.ops.base import Composite, Elements, Fusible
from qiln.ops.checks import Check, Checked, CheckIndex, check, check_index, checked
from qiln.ops.control import Branch, Loop, branch, for_each, for_range, instantiate, verify_binding
from qiln.ops.create import Constant, Empty, SizeOf, constant, empty, size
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
from qiln.ops.memory import Clone, Own, Release, Share, Transfer
from qiln.ops.products import MatMul, matmul, multiply_and_sum
from qiln.ops.recursion import TOO_DEEP, Call, Recur, Recursion
from qiln.ops.reductions import REDUCERS, Accumulate, Reduce, accumulate, identity, reduce, without
from qiln.ops.storage import is_alias, keeps_order, strided_values, targets

__all__ = [
    "GENERATOR_WORDS", "INTO", "NEW", "REDUCERS", "TOO_DEEP", "UFUNCS", "Accumulate", "Branch",
    "Call", "Cast", "Check", "CheckIndex", "Checked", "Clone", "Composite", "Concatenate",
    "Constant", "Convert", "Copy", "Draw", "Elements", "Elementwise", "Empty", "Fusible", "Gather",
    "Host", "Kernel", "Loop", "MatMul", "Nonzero", "Output", "Own", "Recur", "Recursion", "Reduce",
    "Release", "Reshape", "Scatter", "Select", "Share", "SizeOf", "Sort", "Transfer", "Ufunc",
    "UfuncLoop", "Update", "View", "accumulate", "branch", "cast", "check", "check_index",
    "checked", "concatenate", "constant", "convert", "copy", "emit_several", "empty", "for_each",
    "for_range", "full", "gather", "generator_words", "host", "identity", "instantiate", "is_alias",
    "is_whole", "keeps_order", "kernel_node", "matmul", "multiply_and_sum", "nonzero", "reduce",
    "reshape", "scatter", "select", "set_generator_words", "size", "strided_values", "targets",
    "ufunc", "update", "verify_binding", "view", "without",
]  # fmt: skip
