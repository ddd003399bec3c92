"""Where per-image tasks run: here, in local processes, or on a Dask cluster."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from dpyseg.models.isolation import single_threaded

#: Applies a function to items, and yields the results in order.
Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterator[Any]]

MOST_JOBS = 8  # by default
IN_FLIGHT = 1024  # tasks submitted at a time, which bounds the memory that their results take


def default_jobs(images: int) -> int:
    """One process a core, if there are enough images to pay for starting them."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(min(cores or 1, MOST_JOBS, images // (2 if _can_fork() else 12)), 1)


def _can_fork() -> bool:
    """A fork starts at once, and a spawned process imports for seconds. As in torch's own data
    loaders, it is safe on Linux because workers keep to one thread."""
    return sys.platform == "linux" and not torch.cuda.is_initialized()


def _start_worker() -> None:
    """Leave Ctrl-C to the parent, and do not outlive it."""

    def follow(parent: Any) -> None:
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)
    threading.Thread(target=follow, args=(multiprocessing.parent_process(),), daemon=True).start()


def _run_single_threaded(function: Callable[[Any], Any], item: Any) -> Any:
    with single_threaded():
        return function(item)


def _identity(value: Any) -> Any:
    return value


@contextmanager
def workers(client: Any = None, jobs: int = 1) -> Iterator[Mapper]:
    """A mapper on a Dask client or scheduler address, or else on `jobs` local processes."""
    if isinstance(client, str):
        with _connect(client) as connected:
            yield partial(_on_cluster, connected)
    elif client is not None:
        yield partial(_on_cluster, client)
    elif jobs > 1:
        context = multiprocessing.get_context("fork" if _can_fork() else "spawn")
        pool = ProcessPoolExecutor(jobs, context, _start_worker)
        try:
            yield partial(_in_processes, pool)
        finally:
            pool.shutdown(cancel_futures=True)
    else:
        yield lambda function, items: (_run_single_threaded(function, item) for item in items)


def _in_processes(
    pool: ProcessPoolExecutor, function: Callable[[Any], Any], items: Sequence[Any]
) -> Iterator[Any]:
    # Left to multiprocessing, every tensor sent would hold a file descriptor open.
    task = partial(_run_packed, pickle.dumps(function))
    for first in range(0, len(items), IN_FLIGHT):
        yield from map(pickle.loads, pool.map(task, items[first : first + IN_FLIGHT]))


def _run_packed(function: bytes, item: Any) -> bytes:
    return pickle.dumps(_run_single_threaded(pickle.loads(function), item))


def _on_cluster(client: Any, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
    # The function carries the shared factors. As a task it is sent once and, unlike scattered
    # data, is made again if the worker that holds it is lost.
    shared = client.submit(partial(_identity, function), pure=False)
    for first in range(0, len(items), IN_FLIGHT):
        chunk = items[first : first + IN_FLIGHT]
        for future in client.map(_run_single_threaded, [shared] * len(chunk), chunk, pure=False):
            yield future.result()


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError as error:
        raise ValueError(
            "a scheduler needs Dask: in dpyseg's folder, run pip install '.[cluster]'"
        ) from error
    try:
        return Client(address, timeout=10, set_as_default=False)
    except OSError as error:
        raise ValueError(f"no Dask scheduler answers at {address}") from error
