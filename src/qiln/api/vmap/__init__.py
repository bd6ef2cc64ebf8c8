"""`vmap`, in this process or on an executor."""

from qiln.api.vmap.mapping import vmap
