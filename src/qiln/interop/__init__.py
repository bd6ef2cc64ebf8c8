"""Other libraries' programs and objects."""

from qiln.interop import frameworks, jax, pennylane
