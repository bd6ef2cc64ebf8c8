"""Writes a compilation's stages to a folder, and touches no file there that qiln did not write.

A manifest lists the files of the last dump with their digests. A file that has been edited since is
the user's. If one of the user's is in the way, the dump goes to `NAME_1`, `NAME_2` and so on.
"""

from __future__ import annotations

import itertools
import os
import re
from contextlib import suppress
from pathlib import Path

from qiln import ops
from qiln.ir import Program
from qiln.native.llvm import digest
from qiln.optimize import Stage

LEVELS = {0: 0, None: 0, "none": 0, 1: 1, "pipeline": 1, 2: 2, "changed": 2, 3: 3, "pass": 3}
_MANIFEST, _HEADER = ".qiln-dump", "qiln dump 1\n"
_OURS = re.compile(r"\d+_.*\.(qiln|mlir|ll)|\d+_[\w-]*")


def file_name(text: str) -> str:
    return re.sub(r"[^\w-]", "_", text).encode()[:120].decode(errors="ignore") or "_"


def stage_name(stage: Stage) -> str:
    """The path of the stage's file within a dump, without the extension."""
    if stage.last is None:
        return f"0_{file_name(stage.program.name)}"
    return f"{stage.number}_{file_name(stage.pipeline)}/{stage.step}_{file_name(stage.last.title)}"


def end_name(stage: Stage) -> str:
    name = file_name(stage.pipeline)
    return f"{stage.number}_After{name[0].upper()}{name[1:]}"


def is_fused(stage: Stage) -> bool:
    """Whether the stage has kernels or buffer ops, which have no form in MLIR."""
    late = ops.Kernel | ops.Transfer | ops.Release
    return any(isinstance(node.op, late) for node in stage.program.body.walk())


def as_mlir(program: Program) -> str:
    from qiln.exporters.mlir import print_mlir  # Few calls need it.

    return print_mlir(program)


def _entry(folder: Path, path: Path) -> str:
    return f"{digest(path.read_bytes()).hex()} {path.relative_to(folder).as_posix()}\n"


def _claim(folder: Path) -> bool:
    """Empty the folder of its last dump. False if a file of the user's is in the way."""
    manifest = folder / _MANIFEST
    if os.path.lexists(folder) and (folder.is_symlink() or not folder.is_dir()):
        return False
    folder.mkdir(exist_ok=True)
    listed = []
    if os.path.lexists(manifest):
        if manifest.is_symlink() or not manifest.is_file():
            return False
        listed = manifest.read_text("utf-8", "replace").splitlines(keepends=True)
        if listed[:1] != [_HEADER]:
            return False
    top = [path for path in folder.iterdir() if _OURS.fullmatch(path.name)]
    inner = [path for path in top if path.is_dir() and not path.is_symlink()]
    files = [path for path in top if path not in inner]
    files += [path for each in inner for path in each.iterdir() if _OURS.fullmatch(path.name)]
    # Every file that is named like ours must be in the manifest, with its present digest.
    if not all(p.is_file() and not p.is_symlink() and _entry(folder, p) in listed for p in files):
        return False
    for path in files:
        path.unlink()
    for path in inner:
        with suppress(OSError):  # It stays if the user has put other files in it.
            path.rmdir()
    manifest.write_text(_HEADER, "utf-8")
    return True


class Dump:
    """One compilation's folder. `level` is a value of `LEVELS`."""

    def __init__(self, name: str, level: int) -> None:
        self.level, self.previous, stem = level, "", file_name(name)
        names = itertools.chain([stem], (f"{stem}_{k}" for k in itertools.count(1)))
        self.folder = next(filter(_claim, (Path.cwd() / name for name in names)))

    def write(self, name: str, text: str) -> None:
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        with path.open("x", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.write(text)
        with (self.folder / _MANIFEST).open("a", encoding="utf-8") as manifest:
            manifest.write(_entry(self.folder, path))

    def add(self, stage: Stage) -> None:
        text = str(stage.program) if self.level > 1 or stage.is_end or not stage.last else ""
        is_wanted = not stage.last or self.level == 3 or (self.level == 2 and text != self.previous)
        names = [stage_name(stage)] if is_wanted else []
        names += [end_name(stage)] if stage.is_end else []
        self.previous = text
        for name in names:
            self.write(f"{name}.qiln", text)
        if names and not is_fused(stage):
            text = as_mlir(stage.program)
            for name in names:
                self.write(f"{name}.mlir", text)
