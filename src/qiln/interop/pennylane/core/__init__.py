"""How a trace runs PennyLane's code: its queues, and the values that pass between the two."""

from qiln.interop.pennylane.core import autoray_arrays, internals, marshalling
from qiln.interop.pennylane.core.autoray_arrays import is_tensor, is_trained, requires_grad
from qiln.interop.pennylane.core.marshalling import admitted, from_pennylane, to_pennylane
from qiln.interop.pennylane.core.matrices import entropy, expm, fubini_study
from qiln.interop.pennylane.core.object_guards import admit_object, guard_contents
from qiln.interop.pennylane.core.session import NeedsListError, Session, Stream, session
from qiln.interop.pennylane.core.side_effects import Changes, attempt, rehearse
from qiln.interop.pennylane.core.wires import (
    has_run_time_wires,
    label_of,
    processed_wires,
    wires_of,
)
