"""The object code of qiln's own libraries, which is built once for each machine.

Like a program's, it is keyed by its LLVM text, so no list of its inputs can miss one. Writing that
text takes a tenth of a second. So a second entry remembers the key for as long as none of qiln's
files has been touched.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from qiln.native.llvm import cache as disk
from qiln.native.llvm.engine import Source, engine


class Library(NamedTuple):
    """Code that is compiled once for each machine, and loaded when a program first calls it.

    `imports` names what it calls of the runtime library and of `vector_math`.
    `data` has the contents of the other symbols that it reads. `notice` is printed if it has to
    be compiled.
    """

    name: str
    write: Callable[[], Source]
    exports: Sequence[str]
    imports: Sequence[str] = ()
    data: Mapping[str, bytes] = {}
    notice: str = ""


def _stamps(folder: str) -> Iterator[str]:
    """No tool can set a file's `ctime` back, as installers and image builders do its `mtime`."""
    for entry in os.scandir(folder):
        if entry.name.endswith(".py"):
            status = entry.stat()
            yield f"{entry.path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _stamps(entry.path)


@cache
def _installation() -> str:
    stamps = sorted(_stamps(sys.modules["qiln"].__path__[0]))
    return "\n".join([sys.version, np.__version__, *stamps])


def object_code(library: Library) -> bytes:
    shortcut = engine().key(library.name, ascii(_installation()))
    if (key := disk.read(shortcut)) and (code := disk.read(key)):
        return code
    key = engine().source_key(source := library.write())
    if (code := disk.read(key)) is None:
        if library.notice:
            print(library.notice, file=sys.stderr)
        disk.write(key, code := engine().compile(source))
    disk.write(shortcut, key)
    return code
