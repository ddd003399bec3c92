"""Running Pyro programs without touching the caller's random state, parameters or threads."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import pyro
import torch
from threadpoolctl import ThreadpoolController

_LOCK = threading.RLock()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch inside the block, and restore its state afterwards."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        yield


@contextmanager
def isolated(seed: int = 0) -> Iterator[Any]:
    """Run the block with its own seed and an empty parameter store, whose state it yields."""
    with seeded(seed), pyro.get_param_store().scope() as store:
        yield store


@contextmanager
def single_threaded() -> Iterator[None]:
    """Run with no other task in this process, on one thread.

    Pyro's handlers and parameters and torch's seed are global, so two tasks at once would crash.
    One thread makes the rounding, and so the result, the same in every process.
    """
    with _LOCK:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with serial_blas():
                yield
        finally:
            torch.set_num_threads(threads)


@contextmanager
def serial_blas() -> Iterator[None]:
    """NumPy's idle threads spin, and take the cores from torch's."""
    with _LOCK, _thread_pools().limit(limits=1, user_api="blas"):
        yield


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
