"""From a bufferized program to machine code that Python can call. Only this folder knows LLVM."""

from qiln.native.executable import Executable, Table
from qiln.native.library import plain_python, runtime
from qiln.native.numpy_routines import blas

__all__ = ["Executable", "Table", "blas", "plain_python", "runtime"]
