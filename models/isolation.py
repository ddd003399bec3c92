"""Running Pyro programs without touching the caller's random state, parameters or threads.

Each of these blocks is also `exclusive`: it waits for the calls of other threads.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import pyro
import torch
from threadpoolctl import ThreadpoolController

from dpyseg.preprocessing.exclusion import exclusive


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch inside the block, and restore its state afterwards."""
    with exclusive(keep_no_grad=True):
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        with torch.random.fork_rng(devices=gpus):
            torch.default_generator.manual_seed(int(seed))
            for gpu in gpus:
                torch.cuda.default_generators[gpu].manual_seed(int(seed))
            yield


@contextmanager
def isolated(seed: int = 0) -> Iterator[Any]:
    """Run the block with its own seed and an empty parameter store, whose state it yields."""
    with exclusive(), seeded(seed), pyro.get_param_store().scope() as store:
        yield store


@contextmanager
def single_threaded() -> Iterator[None]:
    """Run with no other task in this process, on one thread.

    One thread makes the rounding, and so the result, the same in every process.
    """
    with exclusive():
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
    with exclusive(), _thread_pools().limit(limits=1, user_api="blas"):
        yield


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
