"""What the rest of the package shares."""

from qiln.interop.jax.core import internals
from qiln.interop.jax.core.arrays import (
    JaxArray,
    KeyArray,
    NoRule,
    WeakArray,
    abstract,
    as_jax,
    as_jax_tree,
    canonical,
    class_for,
    flatten,
    held_dtype,
    in_jax,
)
from qiln.interop.jax.core.symbols import Symbols
