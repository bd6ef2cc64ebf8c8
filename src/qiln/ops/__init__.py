"""The ops of the IR. Each class holds all of its rules, and a function beside it emits it."""

from qiln.ops.array import *
from qiln.ops.core import *
from qiln.ops.memory import *
from qiln.ops.quantum import *
from qiln.ops.table import make_op, table
