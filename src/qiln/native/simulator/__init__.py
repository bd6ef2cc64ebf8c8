"""The state-vector simulator, in the language of `native/systems.py`. It is built once per machine.

`steps` decodes and fuses a queue's rows, `passes` runs them block by block in the cache, `kernels`
has the loops over amplitudes, and `circuits` and `observables` have the routines to call.
"""
