"""Facts about programs that several passes and the back end use. Nothing here changes a program."""

from qiln.analysis.aliasing import (
    alias_owners,
    is_alias,
    is_counted,
    is_loaded,
    keeps_order,
    loaded_arrays,
    strided_values,
    targets,
    uncast,
    updated_carries,
    visible_arrays,
)
from qiln.analysis.brief_calls import brief_size
from qiln.analysis.carry_chains import FOLLOWER, LAST, MIRRORED, Reduction
from qiln.analysis.cost import (
    Estimate,
    Work,
    cold_loops,
    is_brief,
    is_hot,
    is_leaf,
    queueing_loops,
    scalar_cost,
)
from qiln.analysis.dataflow import Dataflow, computed_with, depending_on, picked, positions_in
from qiln.analysis.dependence import Plan, is_declared_parallel, plan_loop
from qiln.analysis.exposure import exposed_arrays, may_raise
from qiln.analysis.lifetimes import byte_count, short_lived
from qiln.analysis.obstacles import Dependent, Obstacle
from qiln.analysis.overlap import (
    are_disjoint,
    as_window,
    is_injective,
    load_conflicts,
    may_conflict,
    overwritten,
    updates_in_place,
)
from qiln.analysis.private_arrays import accumulations
from qiln.analysis.ranges import Affine, affine_in, window_bounds
from qiln.analysis.use_def import (
    by_age,
    calls_any,
    defined_in,
    definitions,
    expand,
    is_bulky,
    leaves_of,
    written_out,
)
