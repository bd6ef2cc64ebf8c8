"""Facts about programs that several passes and the back end use. Nothing here changes a program."""

from qiln.analysis.aliasing import (
    is_alias,
    is_counted,
    keeps_order,
    loaded_arrays,
    strided_values,
    targets,
    uncast,
)
from qiln.analysis.cost import Estimate, Work, is_brief, is_hot, is_leaf, queueing_loops
from qiln.analysis.dataflow import (
    CONTROL,
    Dataflow,
    computed_with,
    depending_on,
    picked,
    positions_in,
)
from qiln.analysis.dependence import LAST, Dependent, Plan, Reduction, plan_loop
from qiln.analysis.overlap import is_disturbed, overwritten, undisturbed, updates_in_place
