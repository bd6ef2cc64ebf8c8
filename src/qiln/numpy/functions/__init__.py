"""The NumPy functions that emit ops directly. Importing a module registers its functions."""

from qiln.numpy.functions import (
    broadcast_views,
    contractions,
    generators,
    joining,
    matrix_products,
    methods,
    python_draws,
    scalar_math,
    subscripts,
)
from qiln.numpy.functions.compiled_routines import lapack
from qiln.numpy.functions.generators import Generator, program_generator
from qiln.numpy.functions.shapes import is_contiguous, transpose
