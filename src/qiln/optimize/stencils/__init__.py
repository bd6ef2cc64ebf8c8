"""Passes that keep the rows of stencils in the cache, from one kernel or step to the next."""

from qiln.optimize.stencils.candidates import may_be_time_loop
from qiln.optimize.stencils.passes import block_rows, stage_stencils, tile_in_time
