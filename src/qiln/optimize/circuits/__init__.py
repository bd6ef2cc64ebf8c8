"""Passes on the gates of a circuit."""

from qiln.optimize.circuits import peephole
from qiln.optimize.circuits.peephole import is_own_inverse, is_rotation
