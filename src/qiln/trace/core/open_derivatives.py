"""The derivatives that are being taken around the code that is traced."""

from __future__ import annotations

from qiln.ir import Var

_CAPTURED_ORDER = 2
"""A captured program may be differentiated later, this many times."""


class OpenDerivatives:
    def __init__(self, is_captured: bool) -> None:
        self.count = 0
        self.order = _CAPTURED_ORDER if is_captured else 0
        """How often the code that is being traced may come to be differentiated."""
        self.perturbed: set[Var] = set()
        """The values that they differentiate with respect to."""
