"""The intermediate representation: immutable SSA with nested regions and symbolic sizes."""

from qiln.ir.builder import Block, Builder
from qiln.ir.errors import CompileError, Failure, Location, PerformanceWarning, VerifyError
from qiln.ir.facts import Facts
from qiln.ir.nodes import Effect, Evaluator, Node, Op, Program, Region, require, variables_in
from qiln.ir.rewrite import Cloning, Renaming
from qiln.ir.sizes import (
    ONE,
    ZERO,
    Atom,
    Shape,
    Size,
    axis,
    compose,
    dense_strides,
    identity_index,
    is_affine,
    linear_offset,
    product,
    shifted,
)
from qiln.ir.values import (
    BOOL,
    COMPLEX128,
    DTYPE_NAMES,
    FALSE,
    FLOAT64,
    INDEX,
    INT64,
    INT64_MAX,
    INT64_MIN,
    MAX_ELEMENTS,
    OBJECT,
    TRUE,
    UINT64,
    Const,
    DType,
    Operand,
    Type,
    Var,
    is_inexact,
    is_object,
    size_of,
)
from qiln.ir.verifier import verify

__all__ = [
    "BOOL", "COMPLEX128", "DTYPE_NAMES", "FALSE", "FLOAT64", "INDEX", "INT64", "INT64_MAX",
    "INT64_MIN", "MAX_ELEMENTS", "OBJECT", "ONE", "TRUE", "UINT64", "ZERO", "Atom", "Block",
    "Builder", "Cloning", "CompileError", "Const", "DType", "Effect", "Evaluator", "Facts",
    "Failure", "Location", "Node", "Op", "Operand", "PerformanceWarning", "Program", "Region",
    "Renaming", "Shape", "Size", "Type", "Var", "VerifyError", "axis", "compose", "dense_strides",
    "identity_index", "is_affine", "is_inexact", "is_object", "linear_offset", "product", "require",
    "shifted", "size_of", "variables_in", "verify",
]  # fmt: skip
