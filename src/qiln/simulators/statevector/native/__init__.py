"""The simulator's routines, in the language of `native/language/`. They are built once per machine.

`fusion` decodes and fuses a queue's rows, and `blocking` groups them into passes over the state.
`dispatch` runs a pass with the loops of `amplitudes`. Programs call the routines in `evolution` and
`expectations`.
"""

from qiln.simulators.statevector.native.build import library_call
