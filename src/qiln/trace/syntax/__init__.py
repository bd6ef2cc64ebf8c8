"""A function's syntax tree, and what can be told from it alone."""

from qiln.trace.syntax import source
from qiln.trace.syntax.desugar import fold, is_fold, unstarred
from qiln.trace.syntax.liveness import (
    DEFERRED,
    Jump,
    Names,
    always_jumps,
    analyse,
    bound_names,
    jumps,
    targets,
    uses_type_parameters,
)
from qiln.trace.syntax.source import FunctionNode, all_code, nested_code
