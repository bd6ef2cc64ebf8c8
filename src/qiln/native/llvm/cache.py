"""Object code on disk. A key is a hash of all that went into the code, so no entry goes stale.

The cache is disposable. An entry that is damaged or that someone else could have written, or a
folder that cannot be written, only costs a compilation.
"""

from __future__ import annotations

import hashlib
import os
import stat
import threading
import time
from contextlib import suppress
from pathlib import Path

_DIGEST_BYTES = 20
_USUAL_MEGABYTES = 512
_SWEEPS = 16
"""About how often the folder is measured while as many bytes are written as it may hold."""
_ABANDONED_SECONDS = 3600


def digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=_DIGEST_BYTES).digest()


def reuses_programs() -> bool:
    return os.environ.get("QILN_CACHE") != "0"


def folder() -> Path:
    if chosen := os.environ.get("QILN_CACHE_DIR"):
        return Path(chosen)
    import platformdirs  # Slow to import.

    with suppress(OSError, RuntimeError, KeyError):  # A service's account may have no home.
        if (usual := platformdirs.user_cache_path("qiln")).is_absolute():
            usual.mkdir(mode=0o700, parents=True, exist_ok=True)
            return usual
    return _temporary_folder()


def _temporary_folder() -> Path:
    """One that only this user controls, or else a path below which nothing can exist."""
    import tempfile

    with suppress(OSError):
        path = Path(tempfile.gettempdir(), f"qiln-{os.geteuid()}")
        path.mkdir(mode=0o700, exist_ok=True)
        if stat.S_ISDIR((status := path.lstat()).st_mode) and _is_private(status):
            return path
    return Path(os.devnull)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _limit() -> float:
    setting = os.environ.get("QILN_CACHE_MB") or str(_USUAL_MEGABYTES)
    if not setting.replace(".", "", 1).isdecimal():
        raise ValueError(f"QILN_CACHE_MB must be a number of megabytes, not {setting!r}")
    return float(setting) * 1e6


def entries() -> list[Path]:
    return sorted(folder().glob("*.qilno"))


def read(key: bytes) -> bytes | None:
    path = folder() / f"{key.hex()}.qilno"
    try:
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            entry = file.read()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)
    checksum, code = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return code if checksum == digest(key + code) else None


def write(key: bytes, code: bytes) -> None:
    """Another process sees the whole entry or none of it."""
    path, limit = folder() / f"{key.hex()}.qilno", _limit()
    draft = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}.qilnd")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(digest(key + code) + code)
        draft.replace(path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
    # The key is as good as a random number, and needs no count that processes would have to share.
    if int.from_bytes(key[:4]) * limit < 2**32 * _SWEEPS * len(code):
        _sweep(limit * (1 - 2 / _SWEEPS))


def _sweep(room: float) -> None:
    """Keep the entries that were used last, and drop the drafts of processes that died."""
    found = []
    with suppress(OSError):
        for path in folder().glob("*.qiln[od]"):
            with suppress(OSError):
                found.append((path.stat(), path))
    for status, path in sorted(found, key=lambda pair: -pair[0].st_mtime):
        room -= status.st_size
        is_old = time.time() - status.st_mtime > _ABANDONED_SECONDS
        if is_old if path.suffix == ".qilnd" else room < 0:
            with suppress(OSError):
                path.unlink()
