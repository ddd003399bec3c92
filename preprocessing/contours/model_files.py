"""The files of a pretrained model: where they are, whether they changed, and what they declare."""

import hashlib
import json
import os
import time
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLOCK_TICK = 2.0  # seconds: the coarsest steps in which a file system records a change


def model_name(name: str | os.PathLike) -> str:
    """A folder as an absolute path, which means the same anywhere. A hub's name stays as it is."""
    path = os.path.expanduser(name)
    local = isinstance(name, os.PathLike) or path.startswith(".") or os.path.isdir(path)
    return os.path.abspath(path) if local else path


def weights_digest(name: str) -> str:
    """A hash of the weights and configs in a model's folder or, for a hub's model, its name."""
    folder = Path(model_name(name))
    if not folder.is_dir():
        return name
    files = sorted(f for f in folder.iterdir() if f.suffix in (".json", ".safetensors"))
    digests = [(file.name, _file_digest(file)) for file in files if file.is_file()]
    return hashlib.sha256(repr(digests).encode()).hexdigest()


def _file_digest(file: Path) -> str:
    status = file.stat()
    # A file that is younger than a tick could change again and keep the same times.
    young = abs(time.time() - max(status.st_mtime, status.st_ctime)) < CLOCK_TICK
    state = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return (_content_digest.__wrapped__ if young else _content_digest)(file, state)


@lru_cache(maxsize=256)
def _content_digest(file: Path, state: tuple[int, ...]) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


class Normalisation(NamedTuple):
    """How a model wants its pixels. The default is for one that does not say."""

    white: float = 255  #: what the levels are divided by
    mean: Any = IMAGENET_MEAN
    std: Any = IMAGENET_STD

    def __call__(self, rgb: np.ndarray) -> np.ndarray:
        return ((rgb / self.white - self.mean) / self.std).astype(np.float32)


def declared_normalisation(name: str) -> Normalisation:
    """Read as plain JSON, because the image processors of `transformers` need torchvision."""
    from transformers.utils import cached_file

    def read(file: str) -> dict[str, Any]:
        path = cached_file(name, file, _raise_exceptions_for_missing_entries=False)
        return json.loads(Path(path).read_text("utf-8")) if path else {}

    own = read("preprocessor_config.json") or read("processor_config.json").get("image_processor")
    settings = {key: value for key, value in (own or {}).items() if value is not None}
    white = 1 / settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    if not settings.get("do_normalize", True):
        return Normalisation(white, 0, 1)
    mean, std = settings.get("image_mean", IMAGENET_MEAN), settings.get("image_std", IMAGENET_STD)
    return Normalisation(white, mean, std)
