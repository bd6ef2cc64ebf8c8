"""Transformations of nodes: evaluation, derivatives and batching.

Reverse mode is `jvp`, then `split` into a known and a linear part, then `transpose`.
"""

from qiln.transforms.batch import map_over
from qiln.transforms.evaluator import evaluate_flat
from qiln.transforms.forward import jvp
from qiln.transforms.sparsity import keeping_structural_zeros
from qiln.transforms.split import UNREPEATABLE, has_state, require_linear, split, without_prints
from qiln.transforms.stacked_loops import stack
from qiln.transforms.transpose import transpose
