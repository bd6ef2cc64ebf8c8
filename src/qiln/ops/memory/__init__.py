"""The ops that own memory, share it with Python, or call Python."""

from qiln.ops.memory.host import Host, host
from qiln.ops.memory.load_store import (
    READ_ONLY,
    SHARED_ARRAY_CHANGED,
    Access,
    Borrow,
    Load,
    Probe,
    Store,
    load,
    store,
)
from qiln.ops.memory.ownership import Clone, Own, Release, Share, Transfer
