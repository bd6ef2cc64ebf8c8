"""The intermediate representation: immutable SSA with nested regions and symbolic sizes.

A `Program` has a `Region` of `Node`s, and each node applies an `Op` to values. The ops themselves
are in `qiln.ops`. This package also builds, renames, verifies, prints and interprets the IR.
"""

from qiln.ir import tree
from qiln.ir.annotations import forward_annotations, signature_of, with_readable_annotations
from qiln.ir.builder import Block, Builder
from qiln.ir.call_guards import MISSING, Action, Input, Layout, Step, is_nested
from qiln.ir.errors import (
    NOWHERE,
    CompileError,
    Failure,
    Location,
    OutOfScopeError,
    PerformanceWarning,
    VerifyError,
    is_own_frame,
    on_one_line,
    warn_caller,
)
from qiln.ir.evaluation import Evaluation
from qiln.ir.facts import Facts
from qiln.ir.frozen_classes import frozen
from qiln.ir.loading import LAZY_PACKAGES, load, load_everything
from qiln.ir.nodes import Effect, Evaluator, Node, Op, Region, require, variables_in, walk
from qiln.ir.printer import FORMS, plain_form
from qiln.ir.program import FORMAT_VERSION, Program, writes
from qiln.ir.renaming import Cloning, Renaming
from qiln.ir.sizes import (
    ONE,
    ZERO,
    Atom,
    Axis,
    Clamp,
    Compound,
    Quotient,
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
from qiln.ir.stretching import (
    common_length,
    is_stretch_factor,
    members,
    misfits,
    stretch_factor,
    stretch_factors,
    within_domain,
    without_factors,
)
from qiln.ir.symbols import FIXED, Declaration, is_exception_class, kind_of, named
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
