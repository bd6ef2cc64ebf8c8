"""PennyLane's operators, measurements and QNodes as qiln's."""

from qiln.interop.pennylane.circuits import qnode_calls
from qiln.interop.pennylane.circuits.applying import NATIVE
from qiln.interop.pennylane.circuits.passes import with_pass
