"""What the compiler tells its user."""

from qiln.api.diagnostics import recompiles
from qiln.api.diagnostics.explaining import explained, warn_of_fallbacks, warn_of_serial_loops
