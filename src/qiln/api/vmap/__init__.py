"""`vmap`, in this process or on an executor."""

from qiln.api.vmap.chunks import map
from qiln.api.vmap.collectives import all_gather, axis_index, axis_size, pmax, pmean, pmin, psum
from qiln.api.vmap.custom_batching import custom_vmap
from qiln.api.vmap.exchanges import (
    all_to_all,
    pbroadcast,
    ppermute,
    pshuffle,
    psum_scatter,
    pswapaxes,
)
from qiln.api.vmap.mapping import vmap
