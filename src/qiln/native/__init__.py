"""From a bufferized program to machine code that Python can call. Only this folder knows LLVM."""

from qiln.native.errstate import is_strict
from qiln.native.executable import Executable, Table
from qiln.native.library import plain_python, runtime
from qiln.native.numpy_routines import blas

__all__ = ["Executable", "Table", "blas", "is_strict", "plain_python", "runtime"]
