"""Visual words from a pretrained vision transformer. Needs the `pretrained` extra."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

from dpyseg.preprocessing.features import Feature
from dpyseg.preprocessing.picture import Picture

DEFAULT_MODEL = "facebook/dinov2-small"
PATCHES = 324  # about this many cover an image
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class PretrainedUnavailable(ValueError):
    """The pretrained model cannot be used. The message says what to do."""


@dataclass(frozen=True)
class Pretrained(Feature):
    """The patch features of a transformer, named as on Hugging Face or by its folder."""

    words: int | tuple[int, ...] = (8, 12, 16, 24, 32, 48)
    model: str = DEFAULT_MODEL

    def describe(self, picture: Picture) -> np.ndarray:
        network = load_transformer(self.model)
        height, width = picture.rgb.shape[:2]
        rows = min(max(1, round((PATCHES * height / width) ** 0.5)), PATCHES)
        columns, patch = max(1, round(PATCHES / rows)), network.config.patch_size
        image = Image.fromarray(picture.rgb).resize(
            (columns * patch, rows * patch), Image.Resampling.BICUBIC
        )
        pixels = ((np.asarray(image) / 255 - IMAGENET_MEAN) / IMAGENET_STD).astype(np.float32)
        with torch.no_grad():
            batch = torch.from_numpy(pixels).permute(2, 0, 1)[None]
            # Class and register tokens come before the patches.
            tokens = network(batch, interpolate_pos_encoding=True).last_hidden_state[
                0, -rows * columns :
            ]
            grid = F.interpolate(
                tokens.T.reshape(1, -1, rows, columns), scale_factor=2, mode="bilinear"
            )
        return F.normalize(grid[0].permute(1, 2, 0), dim=-1).numpy()


def pretrained_features(choice: bool | str) -> tuple[Pretrained, ...]:
    """None for False, the default model's for True, or those of a model's name or folder."""
    return (Pretrained(model=DEFAULT_MODEL if choice is True else str(choice)),) if choice else ()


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
