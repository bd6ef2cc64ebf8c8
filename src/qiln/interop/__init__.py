"""Other libraries' programs and objects."""

from qiln.interop import jax, pennylane
