"""Looking inside a compiled function while it runs."""

from qiln.api.callbacks import callback
from qiln.api.callbacks import debug_print as print

__all__ = ["callback", "print"]
