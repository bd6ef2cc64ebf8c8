"""What the formats for other machines share."""

from qiln.exporters.core.bases import Readout
from qiln.exporters.core.formulas import FORMULAS, UNGUARDED, formula, write_formula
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
    shape_of,
)
from qiln.exporters.core.refusals import without_objects
from qiln.exporters.core.walk import Exporter
