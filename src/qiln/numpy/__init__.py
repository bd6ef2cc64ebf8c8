"""NumPy's names. Each is NumPy's own object, so it works in and out of compiled functions alike.

The modules of this package tell the tracer how to compile them.
"""

from typing import TYPE_CHECKING, Any

import numpy as _numpy

from qiln.numpy import library, orders
from qiln.numpy.base import fallback, windows
from qiln.numpy.functions import (
    contractions,
    draws,
    generators,
    joining,
    matrix_products,
    methods,
    scalar_math,
    subscripts,
)

if TYPE_CHECKING:
    from numpy import *
else:
    __all__ = _numpy.__all__

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'qiln.numpy' has no attribute {name!r}")
        return globals().setdefault(name, getattr(_numpy, name))

    def __dir__() -> list[str]:
        return list(__all__)
