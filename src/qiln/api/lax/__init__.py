"""JAX's functional control flow, and refs."""

from qiln.api.lax.conditionals import cond, platform_dependent, run, select, switch
from qiln.api.lax.lax_loops import fori_loop, scan, while_loop
from qiln.api.lax.refs import new_ref
from qiln.api.lax.sequences import associative_scan
from qiln.api.lax.stacking import Stacking, common_size, row_of
