"""The kernel suite: numerical programs in ordinary NumPy style."""

from kernels import dynamics, grids, learning, linear_algebra, search  # noqa: F401
from kernels.registry import SUITE

__all__ = ["SUITE"]
