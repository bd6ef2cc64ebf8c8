"""Writing LLVM IR, compiling it and caching the object code."""

from qiln.native.llvm import cache, lanes, masks, pcg, tiles, ufunc_formulas, vector_math
from qiln.native.llvm.cache import digest
from qiln.native.llvm.engine import Effort, Source, engine
from qiln.native.llvm.lanes import Lanes, Number, llvm_type, part_dtype, word
from qiln.native.llvm.llvm_text import Code, Module, Typed
from qiln.native.llvm.prebuilt import Library, object_code
from qiln.native.llvm.processors import usable_cores
