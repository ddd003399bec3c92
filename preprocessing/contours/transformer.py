"""The patch features of a pretrained vision transformer. Needs the `pretrained` extra."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

DEFAULT_MODEL = "facebook/dinov2-small"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class PretrainedUnavailable(ValueError):
    """The pretrained model cannot be used. The message says what to do."""


@torch.no_grad()
def patch_features(rgb: np.ndarray, model: str, patches: int) -> Tensor:
    """(D, rows, columns), on a grid of about `patches` that spans the image."""
    network = load_transformer(model)
    height, width = rgb.shape[:2]
    rows = min(max(1, round((patches * height / width) ** 0.5)), patches)
    columns, side = max(1, round(patches / rows)), network.config.patch_size
    image = Image.fromarray(rgb).resize((columns * side, rows * side), Image.Resampling.BICUBIC)
    pixels = ((np.asarray(image) / 255 - IMAGENET_MEAN) / IMAGENET_STD).astype(np.float32)
    batch = torch.from_numpy(pixels).permute(2, 0, 1)[None]
    tokens = network(batch, interpolate_pos_encoding=True).last_hidden_state[0]
    return tokens[-rows * columns :].T.reshape(-1, rows, columns)  # class tokens come first


@cache
def load_transformer(name: str) -> Any:
    """Download the model if need be. Only safetensors are read, and none of its code is run."""
    try:
        import transformers
    except ImportError as error:
        raise PretrainedUnavailable(
            "pretrained words need transformers: in dpyseg's folder, pip install '.[pretrained]'"
        ) from error
    transformers.logging.disable_progress_bar()
    try:
        with torch.random.fork_rng(devices=[]):
            network = transformers.AutoModel.from_pretrained(
                name, use_safetensors=True, trust_remote_code=False, dtype=torch.float32
            )
    except (OSError, ValueError) as error:
        raise PretrainedUnavailable(
            f"cannot load the model {name!r}: check its name and the connection to huggingface.co, "
            "or name a folder that holds its config.json and model.safetensors"
        ) from error
    if not isinstance(getattr(network.config, "patch_size", None), int):
        raise PretrainedUnavailable(
            f"{name!r} is not a vision transformer: name one such as {DEFAULT_MODEL}"
        )
    return network.eval()


def weights_digest(name: str) -> str:
    """A hash of the files of a model in a folder, or the name of one on the hub."""
    files = sorted(path for path in Path(name).glob("*") if path.is_file())
    return hashlib.sha256(b"".join(path.read_bytes() for path in files) + name.encode()).hexdigest()
