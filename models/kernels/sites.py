"""The Pyro parameters and sample sites that a kernel meets while it is worked out."""

from itertools import count
from typing import Any

from pyro.poutine.messenger import Messenger
from torch import Tensor

from dpyseg.models.settings import Setting, current_value


def kernel_setting(name: str, setting: Setting) -> Tensor:
    """The current value of a kernel's positive setting, as one number on the CPU."""
    value = current_value(name, setting)
    if value.numel() != 1:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, but a kernel takes one value at a time: "
            "draw outside any plate, and without vectorize_particles=True or parallel=True"
        )
    return value.reshape(()).cpu()


class SiteWatcher(Messenger):
    """Notes whether its block met a parameter or a sample site, and so has no fixed result."""

    def __init__(self) -> None:
        super().__init__()
        self.met = False

    def _process_message(self, message: Any) -> None:
        self.met |= message["type"] in ("param", "sample")
        super()._process_message(message)


class DistinctNames(SiteWatcher):
    """Adds `_2`, `_3`, ... to the names in its block that are `taken`, and takes those it gives."""

    def __init__(self, taken: set[str]) -> None:
        super().__init__()
        self._taken = taken
        self._given: dict[str, str] = {}

    def _pyro_sample(self, message: Any) -> None:
        name = message["name"]
        if name not in self._given:
            choices = (name if number == 1 else f"{name}_{number}" for number in count(1))
            self._given[name] = next(free for free in choices if free not in self._taken)
            self._taken.add(self._given[name])
        message["name"] = self._given[name]

    def _pyro_param(self, message: Any) -> None:
        self._pyro_sample(message)
        # The parameter store reads the name from the arguments.
        message["args"] = (message["name"], *message["args"][1:])
