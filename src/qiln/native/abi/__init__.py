"""The layouts that compiled code, the runtime library, CPython and NumPy agree on."""

from qiln.native.abi import numpy_routines
from qiln.native.abi.cpython import *
from qiln.native.abi.numpy_routines import blas
from qiln.native.abi.record_types import *
from qiln.native.abi.records import *
from qiln.native.abi.support import check_support
