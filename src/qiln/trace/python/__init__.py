"""Python at run time: the objects, calls and statements that have no native form.

Each becomes a `host` op. `python_calls.py` emits it, `escape.py` hands the operands over,
`thunks.py` generates the function that the op calls, and `sync.py` keeps outside state up to date
around it. `results.py` hands over what the function returns.
"""

from qiln.trace.python.error_paths import ErrorPaths
from qiln.trace.python.escape import Handover
from qiln.trace.python.generator_state import SharedGenerator
from qiln.trace.python.outline import outline
from qiln.trace.python.python_calls import PythonCalls, Touches, name_of
from qiln.trace.python.results import Results
from qiln.trace.python.stacks import Stacks, rearranged
from qiln.trace.python.sync import Sync
from qiln.trace.python.thunks import Invoke, finisher
