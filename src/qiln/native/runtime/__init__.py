"""The runtime library, in the language of `native/language/`. Other libraries may call these.

Python imports these files only to compile them, when the cache is cold.
"""

from qiln.native.runtime.blocks import raw_calloc, raw_free, raw_malloc, scratch
from qiln.native.runtime.buffers import next_array
from qiln.native.runtime.stopping import stops
from qiln.native.runtime.threads import launch
