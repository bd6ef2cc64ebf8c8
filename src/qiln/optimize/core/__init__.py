"""The skeleton of a pass, and the passes that clean up after the others."""

from qiln.optimize.core.dead_code import eliminate_dead_code
from qiln.optimize.core.load_copies import may_write_shared, snapshot_loads
from qiln.optimize.core.rewriter import Rewriter, apply_rule
from qiln.optimize.core.simplify import simplify
