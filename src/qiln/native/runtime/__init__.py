"""The runtime library, in the language of `native/language/`."""

from qiln.native.runtime.blocks import discard, obtain, obtain_zeros, scratch
from qiln.native.runtime.boxing import ALIGNED, C_ORDER, WRITEABLE
from qiln.native.runtime.numpy_calls import following
from qiln.native.runtime.stopping import stops
from qiln.native.runtime.threads import CHUNK_WORK, MAX_CHUNKS, launch
