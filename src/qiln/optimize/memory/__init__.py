"""Passes that decide who owns memory."""

from qiln.optimize.memory.borrowing import borrow_shared_arrays
from qiln.optimize.memory.bufferize import bufferize
from qiln.optimize.memory.stack import allocate_on_stack
