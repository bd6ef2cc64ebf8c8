"""Object code on disk. A key is a hash of all that went into the code, so no entry goes stale.

The cache is disposable. An entry that is damaged, or a folder that cannot be written, only costs
a compilation.
"""

from __future__ import annotations

import hashlib
import os
import threading
from contextlib import suppress
from pathlib import Path

_DIGEST_BYTES = 20


def digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=_DIGEST_BYTES).digest()


def reuses_programs() -> bool:
    return os.environ.get("QILN_CACHE") != "0"


def folder() -> Path:
    if chosen := os.environ.get("QILN_CACHE_DIR"):
        return Path(chosen)
    import platformdirs  # Slow to import.

    return platformdirs.user_cache_path("qiln")


def entries() -> list[Path]:
    return sorted(folder().glob("*.qilno"))


def read(key: bytes) -> bytes | None:
    try:
        entry = (folder() / f"{key.hex()}.qilno").read_bytes()
    except OSError:
        return None
    checksum, code = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return code if checksum == digest(key + code) else None


def write(key: bytes, code: bytes) -> None:
    """Another process sees the whole entry or none of it."""
    path = folder() / f"{key.hex()}.qilno"
    draft = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}.draft")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft.write_bytes(digest(key + code) + code)
        draft.replace(path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
