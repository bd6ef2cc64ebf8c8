"""From a bufferized program to machine code for this processor.

`emit.py` writes the LLVM text node by node, and `executable.py` compiles and links it. Array work
is in `kernels.py`, and `loop_forms.py` runs each scalar loop as it is scheduled.
"""

from qiln.native.cpu.executable import Executable, Table
from qiln.native.cpu.frame import KernelForm, LibraryCall, LibraryOp
from qiln.native.cpu.loader import plain_python, runtime
