"""Runs the parts of one job on an executor, and sends the job about once to each worker.

`concurrent.futures` cannot address a worker. So a task names a large job only by its digest, and a
worker that lacks the job hands the task back. That task is submitted again with the job, and most
likely reaches the same worker, which is idle.
"""

from __future__ import annotations

import hashlib
import itertools
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from queue import SimpleQueue
from typing import Any, NamedTuple

Part = tuple[Any, ...]
"""The arguments of the job's `run`, of which the first is the size of the part."""
Report = Callable[[Part], object]
"""Is told of each part that has finished."""
_SMALL_BYTES = 1 << 15
"""A smaller job goes with every task, which costs less than a round trip."""

_latest: tuple[bytes, Any] = b"", None
"""In a worker: the digest of the last job that it has unpickled, and that job."""


class _Shared:
    """A job that is pickled once, and only if the executor pickles."""

    def __init__(self, job: Any) -> None:
        self.job = job

    @cached_property
    def pickled(self) -> tuple[bytes, bytes]:
        data = pickle.dumps(self.job, pickle.HIGHEST_PROTOCOL)
        return hashlib.sha256(data).digest(), data


class _Parcel:
    """What a task holds of its job. It becomes a `_Sent` if it leaves the process."""

    def __init__(self, shared: _Shared, is_full: bool) -> None:
        self.shared, self.is_full = shared, is_full

    def __reduce__(self) -> tuple[Any, ...]:
        digest, data = self.shared.pickled
        return _Sent, (digest, data if self.is_full or len(data) < _SMALL_BYTES else b"")

    def opened(self) -> Any:
        return self.shared.job


class _Sent:
    def __init__(self, digest: bytes, data: bytes) -> None:
        self.digest, self.data = digest, data

    def opened(self) -> Any:
        """None if this worker lacks the job."""
        global _latest
        digest, job = _latest
        if digest != self.digest:
            if not self.data:
                return None
            _latest = _, job = self.digest, pickle.loads(self.data)
        return job


class _HandedBack(NamedTuple):
    """The result of a task whose worker lacks the job."""

    worker: tuple[str, int]


def _run(parcel: _Parcel | _Sent, part: Part, ticket: int = 0) -> Any:
    """The ticket makes each task unique, so an executor that caches results runs it anyway."""
    job = parcel.opened()
    return _HandedBack((os.uname().nodename, os.getpid())) if job is None else job.run(*part)


def _delivered(parcel: _Parcel) -> _Parcel:
    return parcel


def is_dask(executor: Any) -> bool:
    return hasattr(executor, "scheduler_info")


def _dask_futures(client: Any, job: Any, parts: Sequence[Part]) -> list[Any]:
    # Dask moves the job itself. Unlike scattered data, a task's result outlives its worker.
    parcel = client.submit(_delivered, _Parcel(_Shared(job), True), pure=False)
    return [client.submit(_run, parcel, part, pure=False) for part in parts]


async def await_results(client: Any, job: Any, parts: Sequence[Part], report: Report) -> list[Any]:
    """`results` on an asynchronous Dask client."""
    futures, found = _dask_futures(client, job, parts), []
    try:
        for part, future in zip(parts, futures, strict=True):
            found.append(await future)
            report(part)
        return found
    finally:
        await client.cancel([future for future in futures if not future.done()])


def results(executor: Any, job: Any, parts: Sequence[Part], report: Report) -> list[Any]:
    """The parts' results in order. The first error cancels the tasks that have not started."""
    futures = _dask_futures(executor, job, parts) if is_dask(executor) else []
    found = []
    try:
        in_order = futures or _finished_futures(executor, job, parts, futures)
        for part, future in zip(parts, in_order, strict=True):
            found.append(future.result())
            report(part)
        return found
    finally:
        for future in reversed(futures):
            if not future.done():
                future.cancel()


def _finished_futures(
    executor: Any, job: Any, parts: Sequence[Part], futures: list[Any]
) -> Iterator[Any]:
    """For each part in order, the future that has run it. All submitted ones go in `futures`."""
    shared, tickets, ended = _Shared(job), itertools.count(), SimpleQueue[tuple[int, int, Any]]()
    supplied: dict[tuple[str, int], int] = {}
    """For each worker, the ticket of the last task that was sent with the job for its sake."""
    finished: dict[int, Any] = {}

    def submit(number: int, is_full: bool) -> int:
        ticket = next(tickets)
        futures.append(executor.submit(_run, _Parcel(shared, is_full), parts[number], ticket))
        futures[-1].add_done_callback(lambda future: ended.put((number, ticket, future)))
        return ticket

    for number in range(len(parts)):
        submit(number, False)
    for wanted in range(len(parts)):
        while wanted not in finished:
            number, ticket, future = ended.get()
            has_failed = future.cancelled() or future.exception() is not None
            if has_failed or not isinstance(back := future.result(), _HandedBack):
                finished[number] = future
            elif ticket < supplied.get(back.worker, -1):
                submit(number, False)  # The job is on its way, behind this task.
            else:
                supplied[back.worker] = submit(number, True)
        yield finished.pop(wanted)
