"""Turns a Python function into a program, by interpreting its syntax tree on stand-ins.

What is known while compiling runs at once. What is known only at run time is recorded as ops.
`entry.py` is the way in. Each folder imports only from those above it in this list:

    core         the state of a trace, the stand-ins for numbers and arrays, the table of rules
    syntax       a function's syntax tree, and its liveness
    numbers      Python's arithmetic, and numbers whose type depends on the path
    values       variables, lists and other objects
    control      run-time loops and branches, and the joins after them
    outside      arguments, globals and the guards on them
    calls        calls, attributes, operators and built-ins
    interpreter  statements and expressions
    python       code that has no native form, and so runs in Python
"""

from qiln.trace.entry import Argument, Traced, trace_call, users_part
