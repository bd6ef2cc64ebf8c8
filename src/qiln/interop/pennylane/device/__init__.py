"""`pennylane.device("qiln.qubit")`, which runs PennyLane's tapes with no trace and no compilation.

`preprocessing` rewrites a tape into what the rest can run. `encoding` turns its operators into a
queue of gates, which `simulation` hands to the simulator's compiled programs. `readouts` and
`sampling` compute the measurements, and `derivatives` their Jacobians and products.

This package uses only what PennyLane documents, and none of the packages beside it.
"""

from qiln.interop.pennylane.device.qubit_device import QilnQubit
