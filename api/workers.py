"""Where per-image tasks run: here, in local processes, or on a Dask cluster."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from dpyseg.models.isolation import single_threaded
from dpyseg.preprocessing.images.raster import ImageError
from dpyseg.preprocessing.images.reading import ImageSource

#: Applies a function to items, and yields in order each result or a `Failure`.
Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterator[Any]]

MOST_JOBS = 8  # by default
IN_FLIGHT = 1024  # tasks on a cluster at a time, which bounds the memory that their results take


class Failure(NamedTuple):
    """What went wrong with one image. It costs that image alone."""

    cause: str
    names_image: bool = False

    def message(self, image: ImageSource, name: str) -> str:
        """One line. An image that is no file is called by its `name`."""
        if isinstance(image, str | os.PathLike):
            return self.cause if self.names_image else f"{image}: {self.cause}"
        return f"image {name}: {self.cause.removeprefix('image: ')}"


KILLED = Failure("the process that worked on it was killed, perhaps for want of memory")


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


def attempt(function: Callable[[Any], Any], item: Any) -> Any:
    """The function's result, or a `Failure` if the fault lies with this one image."""
    try:
        return function(item)
    except ImageError as error:
        return Failure(str(error), names_image=True)
    except FloatingPointError as error:
        return Failure(f"its fit broke down: {error}")
    except (MemoryError, RuntimeError) as error:  # torch has no error class for the CPU's memory
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "alloc" in str(error):
            return Failure("there is not enough memory for it")
        raise


def _run_task(function: Callable[[Any], Any], item: Any) -> Any:
    with single_threaded():
        return attempt(function, item)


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
        with closing(_Processes(jobs)) as processes:
            yield processes.map
    else:
        yield lambda function, items: (_run_task(function, item) for item in items)


class _Processes:
    """A pool of local processes that outlives the death of one."""

    def __init__(self, jobs: int) -> None:
        context = multiprocessing.get_context("fork" if _can_fork() else "spawn")
        self._new_pool = partial(ProcessPoolExecutor, jobs, context, _start_worker)
        self._pool, self._ahead = self._new_pool(), 8 * jobs

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
        # Left to multiprocessing, every tensor sent would hold a file descriptor open.
        task = partial(_run_packed, pickle.dumps(function))
        futures: dict[int, Future] = {}
        for number, item in enumerate(items):
            with suppress(BrokenProcessPool):
                for later in range(number, min(number + self._ahead, len(items))):
                    futures[later] = futures.get(later) or self._pool.submit(task, items[later])
            future = futures.pop(number, None)
            if future is None or isinstance(future.exception(), BrokenProcessPool):
                # A death ends all the pool's tasks. Only one that dies alone is the cause.
                future = self._restart().submit(task, item)
                futures = {n: f for n, f in futures.items() if f.done() and _succeeded(f)}
            if isinstance(future.exception(), BrokenProcessPool):
                self._restart()
                yield KILLED
            else:
                yield pickle.loads(future.result())

    def _restart(self) -> ProcessPoolExecutor:
        self.close()
        self._pool = self._new_pool()
        return self._pool


def _succeeded(future: Future) -> bool:
    return not future.cancelled() and future.exception() is None


def _run_packed(function: bytes, item: Any) -> bytes:
    return pickle.dumps(_run_task(pickle.loads(function), item))


def _on_cluster(client: Any, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
    from distributed import KilledWorker

    # The function carries the shared factors. As a task it is sent once and, unlike scattered
    # data, is made again if the worker that holds it is lost.
    shared = client.submit(partial(_identity, function), pure=False)
    for first in range(0, len(items), IN_FLIGHT):
        chunk = items[first : first + IN_FLIGHT]
        for future in client.map(_run_task, [shared] * len(chunk), chunk, pure=False):
            yield KILLED if isinstance(future.exception(), KilledWorker) else future.result()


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
