"""NumPy's composite functions, in plain Python and NumPy. They are traced like users' code."""

from qiln.numpy.library import (
    arranging,
    grids,
    linear_algebra,
    math_loops,
    searching,
    signals,
    statistics,
    ufunc_methods,
)
