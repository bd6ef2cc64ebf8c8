"""The ops on numbers and arrays."""

from qiln.ops.array.carries import Carries
from qiln.ops.array.checks import (
    PYTHON_INTEGER,
    Check,
    Checked,
    CheckIndex,
    check,
    check_index,
    checked,
    checked_cast,
)
from qiln.ops.array.collective import Collective
from qiln.ops.array.constructors import Constant, Empty, SizeOf, constant, define, empty, size
from qiln.ops.array.data_movement import (
    Concatenate,
    Nonzero,
    Resize,
    Scatter,
    concatenate,
    nonzero,
    scatter,
)
from qiln.ops.array.derivative_control import (
    NO_FORWARD_MODE,
    Barrier,
    Checkpoint,
    Custom,
    CustomLinear,
    Forbidden,
    Kink,
    Magnitude,
    Named,
    StopGradient,
    checkpointed,
)
from qiln.ops.array.elementwise import (
    Bitcast,
    Convert,
    Copy,
    Elementwise,
    IsStructuralZero,
    Select,
    Ufunc,
    bitcast,
    convert,
    copy,
    full,
    is_structural_zero,
    negative_zero,
    select,
    ufunc,
    zeros,
)
from qiln.ops.array.growing import Growing, reserve
from qiln.ops.array.indexing import (
    Cast,
    Gather,
    Reshape,
    Update,
    View,
    cast,
    evaluate_index,
    gather,
    is_whole,
    reshape,
    update,
    verify_index,
    view,
)
from qiln.ops.array.kernel import INTO, NEW, Kernel, Output, kernel_node
from qiln.ops.array.lapack_derivatives import Factors, Resolvent, as_pseudoinverse
from qiln.ops.array.matrix_multiply import MatMul, MatVecPair, matmul, transposed
from qiln.ops.array.numpy_calls import (
    GENERATOR_WORDS,
    LAPACK,
    PCG_MULTIPLIER,
    Draw,
    Sort,
    UfuncLoop,
    generator_words,
    set_generator_words,
)
from qiln.ops.array.reductions import (
    POSITIONS,
    REDUCERS,
    Accumulate,
    Position,
    Reduce,
    accumulate,
    depends_on_order,
    flip,
    identity,
    reduce,
    without,
)
from qiln.ops.array.terms import Term
from qiln.ops.array.ufunc_table import PARTIALS, UFUNCS
