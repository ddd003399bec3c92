"""Running Pyro programs without touching the caller's random state or parameters."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyro
import torch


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
