"""From a bufferized program to machine code for this processor."""

from qiln.native.cpu.executable import Executable, Table
from qiln.native.cpu.frame import LibraryCall, LibraryOp
from qiln.native.cpu.loader import plain_python, runtime
