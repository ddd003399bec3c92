"""The patch features of a pretrained vision transformer. Needs the `pretrained` extra."""

import inspect
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dpyseg.preprocessing.contours.model_files import (
    Normalisation,
    declared_normalisation,
    model_name,
    weights_digest,
)
from dpyseg.preprocessing.exclusion import exclusive

DEFAULT_MODEL = "facebook/dinov2-small"
PROBE = (2, 3)  # rows and columns of patches; not square, so that a transposed grid shows


class PretrainedUnavailable(ValueError):
    """The pretrained model cannot be used. The message says what to do."""


class Transformer:
    """A network that has been seen to give one token for each patch, row by row."""

    def __init__(self, network: Any, normalisation: Normalisation) -> None:
        self.network, self.normalisation = network.eval(), normalisation
        self.side = int(np.unique(network.config.patch_size).item())
        if hasattr(network.config, "mask_ratio"):  # a masked autoencoder hides most patches
            network.config.mask_ratio = 0.0
        self.first = self._first_patch_token()

    def __call__(self, rgb: np.ndarray, rows: int, columns: int) -> Tensor:
        """(D, rows, columns), on a grid that spans the image."""
        size = columns * self.side, rows * self.side
        image = Image.fromarray(rgb).resize(size, Image.Resampling.BICUBIC)
        tokens = self._run(np.asarray(image)[None]).last_hidden_state[0]
        return tokens[self.first : self.first + rows * columns].T.reshape(-1, rows, columns)

    @torch.no_grad()
    def _run(self, images: np.ndarray, **options: Any) -> Any:
        accepted = inspect.signature(self.network.forward).parameters
        if "interpolate_pos_encoding" in accepted or "kwargs" in accepted:
            options["interpolate_pos_encoding"] = True
        if "noise" in accepted:  # by which a masked autoencoder shuffles its patches
            patches = images[0, :: self.side, :: self.side, 0].size
            options["noise"] = torch.arange(patches).float().expand(len(images), -1)
        batch = torch.from_numpy(self.normalisation(images)).permute(0, 3, 1, 2).contiguous()
        return self.network(pixel_values=batch, **options)

    def _first_patch_token(self) -> int:
        """Change each patch in turn, and see which token changes before attention mixes them.

        Models put class, register and detection tokens on either side, and few declare where.
        """
        (rows, columns), side, rng = PROBE, self.side, np.random.default_rng(0)
        count = rows * columns
        images = np.full((1 + count, rows, side, columns, side, 3), 128, np.uint8)
        for patch, image in enumerate(images[1:]):
            image[patch // columns, :, patch % columns] = rng.integers(256, size=(side, side, 3))
        batch = images.reshape(-1, rows * side, columns * side, 3)
        output = self._run(batch, output_hidden_states=True)
        first, last = output.hidden_states[0], output.last_hidden_state
        if last.ndim != 3 or last.shape[:2] != first.shape[:2] or not last.isfinite().all():
            raise ValueError("its last layer does not have a token for each patch")
        changed = (first[1:] - first[0]).norm(dim=-1).argmax(1).tolist()
        if changed != list(range(changed[0], changed[0] + count)):
            raise ValueError("its tokens are not in the order of the patches")
        return changed[0]


@exclusive()
def patch_features(rgb: np.ndarray, model: str, patches: int) -> Tensor:
    """(D, rows, columns), on a grid of about `patches` that spans the image."""
    height, width = rgb.shape[:2]
    rows = min(max(1, round((patches * height / width) ** 0.5)), patches)
    return load_transformer(model)(rgb, rows, max(1, round(patches / rows)))


@exclusive()
def load_transformer(name: str) -> Transformer:
    """Download the model if need be. Only safetensors are read, and none of its code is run."""
    try:
        import transformers
    except ImportError as error:
        raise PretrainedUnavailable(
            "pretrained words need transformers: in dpyseg's folder, pip install '.[pretrained]'"
        ) from error
    transformers.logging.disable_progress_bar()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would list every weight of an unused head
    try:
        with torch.random.fork_rng(devices=[]):
            return _loaded(model_name(name), weights_digest(name))
    finally:
        transformers.logging.set_verbosity(verbosity)


@lru_cache(maxsize=2)
def _loaded(name: str, digest: str) -> Transformer:
    """`digest` is only part of the cache's key."""
    from transformers import AutoModel

    # Each model runs code of its own in `transformers`, which may raise anything.
    try:
        network, report = AutoModel.from_pretrained(
            name,
            use_safetensors=True,
            trust_remote_code=False,
            dtype=torch.float32,
            output_loading_info=True,
        )
        # The default model declares ImageNet's, and may have been downloaded without that file.
        normalisation = Normalisation() if name == DEFAULT_MODEL else declared_normalisation(name)
    except Exception as error:
        raise PretrainedUnavailable(
            f"cannot load the model {name!r}: check its name and the connection to huggingface.co, "
            "or name a folder that holds its config.json and model.safetensors"
        ) from error
    tower = getattr(network, "vision_model", network)  # of a model of images and text, as CLIP is
    prefix = "" if tower is network else "vision_model."
    needed = [key for key in report["missing_keys"] if key.startswith(prefix)]
    try:
        for key in sorted(needed):
            if "pooler" not in key and "mask_token" not in key:
                raise ValueError(f"its weights lack {key}")
        if not hasattr(tower.config, "patch_size"):
            raise ValueError("it declares no patch size")
        return Transformer(tower, normalisation)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise PretrainedUnavailable(
            f"{name!r} is not a vision transformer that dpyseg can use ({cause}): "
            f"name one such as {DEFAULT_MODEL}"
        ) from error
