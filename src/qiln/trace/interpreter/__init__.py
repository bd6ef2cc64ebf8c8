"""Runs a function's syntax tree.

The classes build on each other: `Names` holds a scope's variables, `Expressions` evaluates in it,
`FrameState` adds the flags for jumps, and `Frame` runs statements, with `Loop` for its loops.
"""

from qiln.trace.interpreter import explicit, statements
from qiln.trace.interpreter.expressions import Expressions, Names, noted
from qiln.trace.interpreter.functions import interpret
from qiln.trace.interpreter.statements import Function
from qiln.trace.interpreter.unbound import CheckedReads
