"""One call at a time, under torch's default settings.

Pyro's handlers and parameters, torch's seed and default type, and the size of the thread pools all
belong to the whole process. So every call that computes with them takes the one lock here. With
one lock, and none taken before it, no two calls can wait for each other.
"""

import concurrent.futures.thread  # noqa: F401 - see the hook on fork
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, wraps
from typing import Any, Self, overload

import filelock  # noqa: F401 - see the hook on fork
import torch

from dpyseg.preprocessing.checks import plain

_LOCK = threading.RLock()

if hasattr(os, "register_at_fork"):
    # A fork waits for its turn. A child made during another thread's call would inherit that
    # call's handlers, and a lock that nobody is left to release. The call may need a thread pool or
    # a file lock to finish, so their hooks must run after this one, and are registered before it.
    os.register_at_fork(
        before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
    )


@contextmanager
def exclusive(keep_no_grad: bool = False) -> Iterator[None]:
    """Run with no other call in this process, and with none of the caller's settings of torch.

    A step that dpyseg may itself take without gradients passes `keep_no_grad`.
    """
    with _LOCK, ExitStack() as restore:
        gradients = torch.is_grad_enabled() or not keep_no_grad
        if torch.is_inference_mode_enabled():
            restore.enter_context(torch.inference_mode(False))
        if torch.is_grad_enabled() != gradients:
            restore.enter_context(torch.set_grad_enabled(gradients))
        for kind in ("cpu", "cuda", "mps", "xpu"):
            if torch.is_autocast_enabled(kind):
                restore.enter_context(torch.autocast(kind, enabled=False))
        if torch.get_default_dtype() != torch.float32:
            restore.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
        if not torch.empty(0).is_cpu:
            restore.enter_context(torch.device("cpu"))
        yield


def public[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Marks a call that users make: it is `exclusive`, and gets NumPy's numbers as Python's."""

    @wraps(function)
    def guarded(*arguments: Any, **options: Any) -> T:
        with exclusive():
            return function(*map(plain, arguments), **{k: plain(v) for k, v in options.items()})

    return guarded


class lazy_property[T](cached_property[T]):
    """A `cached_property` that is worked out `exclusive`ly."""

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> T: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        with exclusive(keep_no_grad=True):
            return super().__get__(instance, owner)
