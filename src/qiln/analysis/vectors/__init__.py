"""The vector forms of a loop. A pass asks if they exist and pay, and the back end emits them.

Only programs with loops import this package.
"""

from qiln.analysis.vectors.divergence import Divergence
from qiln.analysis.vectors.kernel_form import MIN_COUNT, KernelLoop, as_kernel
from qiln.analysis.vectors.lane_cost import LaneCost
from qiln.analysis.vectors.lane_form import LaneLoop, in_lanes, may_have_lanes
