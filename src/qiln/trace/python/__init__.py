"""Python at run time: the objects, calls and statements that have no native form."""

from qiln.trace.python import sync
from qiln.trace.python.escape import Handover
from qiln.trace.python.outline import outline
from qiln.trace.python.python_calls import DRAWS, PythonCalls, Touches
from qiln.trace.python.results import Results
from qiln.trace.python.stacks import Stacks, rearranged
from qiln.trace.python.sync import Sync
from qiln.trace.python.thunks import Invoke, Item, finisher
