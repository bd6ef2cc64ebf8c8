"""Control flow as decorators, hints for loops, and callbacks."""

from qiln.api.control.callbacks import (
    ShapeDtypeStruct,
    accelerate,
    callback,
    debug_print,
    pure_callback,
)
from qiln.api.control.decorators import Cond, cond, for_loop, looping, switch, while_loop
from qiln.api.control.loop_hints import nounroll, prange, unroll
