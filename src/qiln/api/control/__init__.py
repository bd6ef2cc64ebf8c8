"""Control flow as functions, and callbacks."""

from qiln.api.control.callbacks import ShapeDtypeStruct, callback, debug_print, pure_callback
from qiln.api.control.decorators import (
    Cond,
    cond,
    for_loop,
    nounroll,
    prange,
    switch,
    unroll,
    while_loop,
)
