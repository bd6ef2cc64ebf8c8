"""The simulator's routines, in the language of `native/language/`. They are built once per machine.

`fusion` decodes and fuses a queue's rows, `blocking` runs them in the cache, `amplitudes` has the
inner loops, and `evolution` and `expectations` have the routines to call.
"""

from qiln.simulators.statevector.native import build
