"""The interfaces that an op may implement, and the ops of control flow."""

from qiln.ops.core.boundaries import Boundary, Carry, ControlFlow, RegionOp, boundary
from qiln.ops.core.control_flow import (
    CPU,
    Branch,
    Loop,
    Platform,
    Scoped,
    Threads,
    branch,
    for_each,
    for_range,
    in_order,
    verify_binding,
)
from qiln.ops.core.formulas import Formula
from qiln.ops.core.recursion import TOO_DEEP, Boundaries, Call, Recur, Recursion, outer_calls
from qiln.ops.core.rule_interfaces import (
    Batch,
    Batchable,
    Composite,
    Cotangents,
    Differentiable,
    Elements,
    Fusible,
    Linear,
    Tangent,
    Tangents,
    batched_type,
)
