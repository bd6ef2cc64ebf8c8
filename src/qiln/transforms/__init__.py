"""Transformations of nodes: evaluation on NumPy, derivatives and batching.

Reverse mode is `jvp`, then `split` into a known and a linear part, then `transpose`. The rules for
loops, branches and recursion are here, and those of every other op are on its class.
"""

from qiln.transforms.batch import map_over
from qiln.transforms.evaluator import evaluate_flat
from qiln.transforms.forward import jvp
from qiln.transforms.lockstep import collectives, refuse_collective, varying_in
from qiln.transforms.policies import BATCHED_PRODUCT, NAMED, PRODUCT, kinds_in
from qiln.transforms.sparsity import keeping_structural_zeros
from qiln.transforms.split import UNREPEATABLE, has_state, require_linear, split, without_prints
from qiln.transforms.stacked_loops import stack
from qiln.transforms.transpose import transpose
