"""Where per-image tasks run: here, in local processes, or on a Dask cluster."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import cloudpickle
import torch

from dpyseg.api.files.sources import path_of
from dpyseg.models.isolation import single_threaded
from dpyseg.preprocessing.images.raster import ImageError
from dpyseg.preprocessing.images.reading import ImageSource

#: Applies a function to items, and yields in order each result or a `Failure`.
Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterator[Any]]
#: As a `Mapper`, but it yields each as soon as it is known, after the number of its item.
EagerMapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterator[tuple[int, Any]]]

MOST_JOBS = 8  # by default
IN_FLIGHT = 1024  # tasks on a cluster at a time, which bounds the memory that they take


class Failure(NamedTuple):
    """What went wrong with one image. It costs that image alone."""

    cause: str
    names_image: bool = False

    def message(self, image: ImageSource, name: str) -> str:
        """One line. An image that is no file is called by its `name`."""
        if path_of(image):
            return self.cause if self.names_image else f"{image}: {self.cause}"
        return f"image {name}: {self.cause.removeprefix('image: ')}"


KILLED = Failure("the process that worked on it was killed, perhaps for want of memory")


def default_jobs(images: int, most: int = MOST_JOBS) -> int:
    """One process a core, if there are enough images to pay for starting them."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(min(cores or 1, most, images // (2 if can_fork() else 12)), 1)


def can_fork() -> bool:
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
    with _mapper(client, jobs, in_order=True) as mapper:
        yield lambda function, items: (result for _, result in mapper(function, items))


def eager_workers(client: Any = None, jobs: int = 1) -> AbstractContextManager[EagerMapper]:
    """As `workers`, for results that must not wait behind a slow one."""
    return _mapper(client, jobs, in_order=False)


@contextmanager
def _mapper(client: Any, jobs: int, in_order: bool) -> Iterator[EagerMapper]:
    if isinstance(client, str):
        with _connect(client) as connected:
            yield partial(_on_cluster, connected, in_order)
    elif client is not None:
        yield partial(_on_cluster, client, in_order)
    elif jobs > 1:
        with closing(_Processes(jobs)) as processes:
            yield partial(processes.map, in_order)
    else:
        yield lambda function, items: enumerate(_run_task(function, item) for item in items)


class _Processes:
    """A pool of local processes that outlives the death of one."""

    def __init__(self, jobs: int) -> None:
        context = multiprocessing.get_context("fork" if can_fork() else "spawn")
        self._new_pool = partial(ProcessPoolExecutor, jobs, context, _start_worker)
        self._pool, self._ahead = self._new_pool(), 8 * jobs

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def map(
        self, in_order: bool, function: Callable[[Any], Any], items: Sequence[Any]
    ) -> Iterator[tuple[int, Any]]:
        # Left to multiprocessing, every tensor sent would hold a file descriptor open.
        task, unsent = partial(_run_packed, _packed(function)), iter(range(len(items)))
        window: list[int] = []  # the numbers of the items that are under way
        futures: dict[int, Future] = {}
        while window := window + list(islice(unsent, self._ahead - len(window))):
            with suppress(BrokenProcessPool):
                for later in window:
                    futures[later] = futures.get(later) or self._pool.submit(task, items[later])
            number = window[0]
            if futures and not in_order:
                wait(futures.values(), return_when=FIRST_COMPLETED)
                done = [n for n in window if n in futures and futures[n].done()]
                number = next((n for n in done if _succeeded(futures[n])), done[0])
            window.remove(number)
            future = futures.pop(number, None)
            if future is None or isinstance(future.exception(), BrokenProcessPool):
                # A death ends all the pool's tasks. Only one that dies alone is the cause.
                future = self._restart().submit(task, items[number])
                futures = {n: f for n, f in futures.items() if f.done() and _succeeded(f)}
            if isinstance(future.exception(), BrokenProcessPool):
                self._restart()
                yield number, KILLED
            else:
                yield number, pickle.loads(future.result())

    def _restart(self) -> ProcessPoolExecutor:
        self.close()
        self._pool = self._new_pool()
        return self._pool


def _succeeded(future: Future) -> bool:
    return not future.cancelled() and future.exception() is None


def _packed(function: Callable[[Any], Any]) -> bytes:
    """A user's model may be a closure or a lambda, which only cloudpickle can send."""
    try:
        return pickle.dumps(function)
    except pickle.PicklingError, AttributeError:
        return cloudpickle.dumps(function)


def _run_packed(function: bytes, item: Any) -> bytes:
    return pickle.dumps(_run_task(pickle.loads(function), item))


def _on_cluster(
    client: Any, in_order: bool, function: Callable[[Any], Any], items: Sequence[Any]
) -> Iterator[tuple[int, Any]]:
    from distributed import KilledWorker, as_completed

    def outcome(future: Any) -> Any:
        return KILLED if isinstance(future.exception(), KilledWorker) else future.result()

    # The function carries the shared factors. As a task it is sent once and, unlike scattered
    # data, is made again if the worker that holds it is lost.
    shared = client.submit(partial(_identity, function), pure=False)
    if in_order:
        for first in range(0, len(items), IN_FLIGHT):
            chunk = items[first : first + IN_FLIGHT]
            futures = client.map(_run_task, [shared] * len(chunk), chunk, pure=False)
            yield from enumerate(map(outcome, futures), first)
        return
    # These items are large, and the scheduler keeps each, so only a few for each thread are sent.
    # In a partial, Dask does not take a name within an item for the key of a task.
    most = min(max(4 * sum(client.nthreads().values()), 32), IN_FLIGHT)
    unsent, finished = enumerate(items), as_completed(loop=client.loop)
    numbers: dict[Any, int] = {}
    while True:
        for number, item in islice(unsent, most - len(numbers)):
            finished.add(future := client.submit(partial(_run_task, item=item), shared, pure=False))
            numbers[future] = number
        if not numbers:
            return
        yield numbers.pop(future := next(finished)), outcome(future)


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
