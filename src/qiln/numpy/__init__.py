"""NumPy's names. Each is NumPy's own object, so it works in and out of compiled functions alike.

The modules of this package tell the tracer how to compile them.
"""

from typing import TYPE_CHECKING, Any

import numpy as _numpy

from qiln.numpy import (  # noqa: F401
    contractions,
    draws,
    fallback,
    generators,
    indexing,
    joining,
    library,
    methods,
    orders,
    products,
    scalar_math,
    windows,
)

if TYPE_CHECKING:
    from numpy import *  # noqa: F403
else:
    __all__ = _numpy.__all__

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'qiln.numpy' has no attribute {name!r}")
        return globals().setdefault(name, getattr(_numpy, name))

    def __dir__() -> list[str]:
        return list(__all__)
