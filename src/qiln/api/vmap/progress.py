"""A progress bar on one line of a terminal."""

from __future__ import annotations

import time
from typing import Self, TextIO

_WIDTH = 24
_SECONDS_APART = 0.1


class Progress:
    """It writes nothing to a file or a pipe."""

    def __init__(self, name: str, total: int, stream: TextIO | None) -> None:
        self.name, self.total, self.done = name[:24], total, 0
        self.stream = stream if stream is not None and total and stream.isatty() else None
        self.start = self.shown = time.monotonic()

    def __enter__(self) -> Self:
        self._show()
        return self

    def __exit__(self, *error: object) -> None:
        self._show("\n")

    def advance(self, count: int) -> None:
        self.done += count
        if time.monotonic() - self.shown >= _SECONDS_APART:
            self._show()

    def _show(self, end: str = "") -> None:
        if self.stream is not None:
            self.shown, bar = time.monotonic(), "#" * (_WIDTH * self.done // self.total)
            counts = f"{self.done}/{self.total} {self.shown - self.start:.0f} s"
            self.stream.write(f"\r{self.name} [{bar:{_WIDTH}}] {counts}{end}")
            self.stream.flush()
