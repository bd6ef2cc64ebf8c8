"""The state-vector simulator. A state is a vector of 2**n amplitudes.

`queueing` lowers a circuit to code that fills a queue of gates. The ops of `routines` run a queue,
differentiate it and take expectation values. `native/` has their machine code, and `reference` has
their NumPy rules. `simulator` puts these behind the interface, and `programs` compiles them for
callers that have a queue already.
"""

from qiln.simulators.statevector import programs
from qiln.simulators.statevector.simulator import StateVector
