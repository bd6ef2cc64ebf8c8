"""NumPy's functions that are written with ops."""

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
from qiln.numpy.functions.generators import Generator, program_generator
from qiln.numpy.functions.routines import as_factors, lapack, without_derivative
from qiln.numpy.functions.shapes import is_contiguous, transpose
