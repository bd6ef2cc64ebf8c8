"""NumPy's names. Each is NumPy's own object, so it works in and out of compiled functions alike.

Importing this package tells the tracer how to compile them:

- `base`: argument conversion, broadcasting, and the fallback to NumPy itself.
- `functions`: the functions that emit ops.
- `library`: the functions that are written in terms of those, as plain NumPy code.
- `result_order`: gives composite functions' results the memory order that NumPy's have.
"""

from typing import TYPE_CHECKING, Any

import numpy as _numpy

from qiln.numpy import base, functions, library, result_order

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
