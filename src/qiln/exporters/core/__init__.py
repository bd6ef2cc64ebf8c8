"""What the formats share.

OpenQASM and QIR subclass `Exporter`, which is built in three layers: `partial_evaluation` computes
with scalars, `emitter` applies gates, and `walk` follows the control flow. MLIR uses only
`formulas`.
"""

from qiln.exporters.core import formulas
from qiln.exporters.core.bases import Readout
from qiln.exporters.core.formulas import op_rows
from qiln.exporters.core.partial_evaluation import (
    Action,
    Inexpressible,
    Late,
    Raised,
    assembled,
    flattened,
    is_late,
    merged,
    refilled,
    require_shapes,
    same,
    scalars,
    summary,
)
from qiln.exporters.core.walk import Exporter
