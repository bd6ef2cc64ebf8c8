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
from contextlib import contextmanager
from functools import cached_property
from queue import SimpleQueue
from typing import Any, NamedTuple

Part = tuple[Any, ...]
"""The arguments of the job's `run`."""
_SMALL_BYTES = 1 << 15
"""A smaller job goes with every task, which costs less than a round trip."""

_latest: tuple[bytes, Any] = b"", None
"""In a worker: the last job that it has opened, after its digest."""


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
    worker: tuple[str, int]


def _run(parcel: _Parcel | _Sent, part: Part, ticket: int = 0) -> Any:
    """The ticket keeps an executor that remembers results from taking a task for an earlier one."""
    job = parcel.opened()
    return _HandedBack((os.uname().nodename, os.getpid())) if job is None else job.run(*part)


def _delivered(parcel: _Parcel) -> _Parcel:
    return parcel


@contextmanager
def _cancelling(futures: list[Any]) -> Iterator[list[Any]]:
    try:
        yield futures
    finally:
        for future in reversed(futures):
            if not future.done():
                future.cancel()


def is_dask(executor: Any) -> bool:
    return hasattr(executor, "scheduler_info")


def _dask_futures(client: Any, job: Any, parts: Sequence[Part]) -> list[Any]:
    # Dask moves the job itself. Unlike scattered data, a task's result outlives its worker.
    parcel = client.submit(_delivered, _Parcel(_Shared(job), True), pure=False)
    return [client.submit(_run, parcel, part, pure=False) for part in parts]


async def await_results(
    client: Any, job: Any, parts: Sequence[Part], take: Callable[[Any], None]
) -> None:
    """`take_results` on an asynchronous Dask client."""
    futures = _dask_futures(client, job, parts)
    try:
        for future in futures:
            take(await future)
    finally:
        await client.cancel([future for future in futures if not future.done()])


def take_results(
    executor: Any, job: Any, parts: Sequence[Part], take: Callable[[Any], None]
) -> None:
    """In the order of the parts. The first error among them cancels what has not started."""
    if is_dask(executor):
        with _cancelling(_dask_futures(executor, job, parts)) as futures:
            for future in futures:
                take(future.result())
        return
    shared, tickets, ended = _Shared(job), itertools.count(), SimpleQueue[tuple[int, int, Any]]()
    supplied: dict[tuple[str, int], int] = {}
    """For each worker, the ticket of the last task that carried the job on its account."""
    finished: dict[int, Any] = {}

    def submit(number: int, is_full: bool) -> int:
        ticket = next(tickets)
        futures.append(executor.submit(_run, _Parcel(shared, is_full), parts[number], ticket))
        futures[-1].add_done_callback(lambda future: ended.put((number, ticket, future)))
        return ticket

    with _cancelling([]) as futures:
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
            take(finished.pop(wanted).result())
