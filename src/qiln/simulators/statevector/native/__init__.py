"""The simulator's routines, in the language of `native/language/`. They are built once per machine.

`fusion` decodes and fuses a queue's rows, `blocking` runs them a cache-sized block at a time, and
`dispatch` picks a loop from `amplitudes` for each op and block. Programs call the routines in
`evolution` and `expectations`.
"""

from qiln.simulators.statevector.native.build import library_call
