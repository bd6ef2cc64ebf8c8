"""Transformations of nodes: evaluation, derivatives and batching.

Reverse mode is `jvp`, then `split` into a known and a linear part, then `transpose`.
"""

from qiln.transforms.batch import map_over
from qiln.transforms.dataflow import computed_with, depending_on
from qiln.transforms.forward import jvp
from qiln.transforms.sparsity import keeping_structural_zeros
from qiln.transforms.split import (
    UNREPEATABLE,
    Split,
    has_state,
    require_linear,
    split,
    without_prints,
)
from qiln.transforms.stack import stack
from qiln.transforms.transpose import transpose

__all__ = [
    "UNREPEATABLE",
    "Split",
    "computed_with",
    "depending_on",
    "has_state",
    "jvp",
    "keeping_structural_zeros",
    "map_over",
    "require_linear",
    "split",
    "stack",
    "transpose",
    "without_prints",
]
