"""The ops of the IR. Each class holds all of its rules, and a function beside it emits it.

- `core`: the rules that an op may have, and loops, branches and calls.
- `array`: arithmetic, indexing, reductions, linear algebra and run-time checks.
- `memory`: ownership of buffers, arrays that Python shares, and calls into Python.
- `quantum`: circuits and gates.
"""

from qiln.ops.array import *
from qiln.ops.core import *
from qiln.ops.memory import *
from qiln.ops.quantum import *
from qiln.ops.table import make_op, table
