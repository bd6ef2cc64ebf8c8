"""`jit` and `capture`, and the compiling behind them."""

from qiln.api.jit.bystanders import is_part_of_trace, setting
from qiln.api.jit.compiled import Compiled, disable_jit, jit
from qiln.api.jit.compiling import compiling, trace_afresh
from qiln.api.jit.dumps import as_mlir
from qiln.api.jit.inlining import Inlining
from qiln.api.jit.leaves import (
    as_arrays,
    at,
    conformed,
    dtype,
    fresh,
    is_array,
    is_leaf,
    is_value,
    matched,
    operand_of,
    rank,
    require_shape,
    shape_text,
    type_of,
    type_text,
    unified,
    values_in,
    with_values,
)
from qiln.api.jit.programs import capture, capturing, evaluate, evaluate_with, flat_values
from qiln.api.jit.signature import Signature
from qiln.api.jit.stages import get_compilation_stage, replace_ir
from qiln.api.jit.staging import (
    Recording,
    Span,
    Transformation,
    Transformed,
    marked,
    pickled_as,
    splice,
    stand_in,
    transformed,
)
from qiln.optimize import default_pipelines, with_passes_applied
