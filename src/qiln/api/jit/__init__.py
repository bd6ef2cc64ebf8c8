"""`jit` and `capture`: from a call to a trace, through the passes, to machine code."""

from qiln.api.jit.abstract_calls import eval_shape
from qiln.api.jit.compiled import Compiled, jit
from qiln.api.jit.compiling import trace_afresh
from qiln.api.jit.dispatcher import Dispatcher
from qiln.api.jit.dumps import as_mlir
from qiln.api.jit.inlining import Inlining
from qiln.api.jit.programs import capture, capturing, evaluate, evaluate_with, flat_values
from qiln.api.jit.reentry import disable_jit, is_part_of_trace
from qiln.api.jit.signature import Signature
from qiln.api.jit.stages import get_compilation_stage, replace_ir
from qiln.api.jit.transformations import Transformation, Transformed, pickled_as, transformed
from qiln.optimize import default_pipelines, with_passes_applied
