"""Runs a function's syntax tree."""

from qiln.trace.interpreter import explicit, statements
from qiln.trace.interpreter.expressions import Expressions, Names, noted
from qiln.trace.interpreter.functions import interpret
from qiln.trace.interpreter.statements import Function
from qiln.trace.interpreter.unbound import CheckedReads
