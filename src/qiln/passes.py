"""Decorators that attach a circuit pass to a QNode. The innermost runs first."""

from qiln.quantum import cancel_inverses, combine_global_phases, decompose, merge_rotations

__all__ = ["cancel_inverses", "combine_global_phases", "decompose", "merge_rotations"]
