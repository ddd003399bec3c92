"""The images that train the networks, and randomly changed crops of them."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from scipy.io import loadmat
from torch import Tensor
from torch.nn import functional as F

from dpyseg.preprocessing.contours.network import EMBEDDING_STRIDE, TOKEN_STRIDE

POINTS = 192  # pixels per crop whose pairs train the embedding


@dataclass(frozen=True)
class Example:
    path: Path
    pixels: np.ndarray  #: (H, W, 3) uint8
    #: (1, H, W): the share of people who drew a boundary within a pixel
    contours: Tensor | None = None
    segments: Tensor | None = None  #: (people, H, W)
    #: (384, rows, columns): DINOv2's patch features of one or more views, each laid over the image
    tokens: tuple[Tensor, ...] = ()


class Targets(NamedTuple):
    contours: Tensor  #: (B, H, W)
    cells: Tensor  #: (B, POINTS): places in the flattened embedding
    together: Tensor  #: (B, POINTS, POINTS): the share of people who group each pair of those


class Batch(NamedTuple):
    images: Tensor  #: (B, 3, H, W)
    tokens: Tensor  #: (B, 384, H/8, W/8), or empty if the examples have none
    targets: Targets  #: of the crops that have labels


class Changes(NamedTuple):
    """How often a crop is changed beyond what a camera would do."""

    turned: float = 0.4  #: by any angle
    swapped: float = 0.2  #: in its colour channels


def labelled_examples(folder: Path, split: str = "train") -> list[Example]:
    examples = []
    for path in sorted((folder / "images" / split).glob("*.jpg")):
        people = loadmat(folder / "groundTruth" / split / f"{path.stem}.mat")["groundTruth"][0]
        lines, segments = (
            torch.from_numpy(np.stack([person[field][0, 0] for person in people]).astype("f4"))
            for field in ("Boundaries", "Segmentation")
        )
        contours = F.max_pool2d(lines, 3, stride=1, padding=1).mean(0, keepdim=True)
        examples.append(Example(path, np.array(Image.open(path)), contours, segments))
    if not examples:
        raise SystemExit(f"{folder}: no images in images/{split}")
    return examples


def random_batch(
    examples: list[Example], side: int, changes: Changes, rng: np.random.Generator
) -> Batch:
    """A crop of each example."""
    images, tokens, contours, cells, together = [], [], [], [], []
    for example in examples:
        grid = _random_grid(example.pixels.shape, side, changes, rng)
        rgb = _sampled(torch.from_numpy(example.pixels).permute(2, 0, 1), grid) / 255
        images.append(_recoloured(rgb, changes, rng))
        if example.tokens:
            view = example.tokens[rng.integers(len(example.tokens))]
            tokens.append(_sampled(view, F.avg_pool2d(grid, TOKEN_STRIDE)))
        if example.contours is not None and example.segments is not None:
            contours.append(_sampled(example.contours, grid)[0].clamp(0, 1))
            cells.append(random_cells(side, rng))
            centres = F.avg_pool2d(grid, EMBEDDING_STRIDE).flatten(1)[:, None, cells[-1]]
            ids = _sampled(example.segments, centres, "nearest")
            together.append((ids == ids.mT).float().mean(0))
    targets = Targets(
        *(torch.stack(x) if x else torch.empty(0) for x in (contours, cells, together))
    )
    return Batch(_channels_last(images), _channels_last(tokens), targets)


def random_cells(side: int, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.choice((side // EMBEDDING_STRIDE) ** 2, POINTS, replace=False))


def _channels_last(crops: list[Tensor]) -> Tensor:
    if not crops:
        return torch.empty(0)
    return torch.stack([crop.permute(1, 2, 0) for crop in crops]).permute(0, 3, 1, 2)


def _sampled(planes: Tensor, grid: Tensor, mode: str = "bilinear") -> Tensor:
    points = grid.permute(1, 2, 0)[None]
    return F.grid_sample(planes[None].float(), points, mode, "reflection", False)[0]


def _random_grid(
    shape: tuple[int, ...], side: int, changes: Changes, rng: np.random.Generator
) -> Tensor:
    """(2, side, side): the places of a crop that is zoomed, turned and mirrored at random."""
    turned = rng.random() < changes.turned
    angle = rng.uniform(-math.pi, math.pi) if turned else rng.normal(0, 0.15)
    cos, sin = math.cos(angle), math.sin(angle)
    zoom = np.exp(rng.uniform(-0.3, 0.4) + rng.normal(0, 0.07, 2)) * [rng.choice([-1, 1]), 1]
    linear = np.array([[cos, -sin], [sin, cos]]) * zoom * side / np.array([[shape[1]], [shape[0]]])
    shift = rng.uniform(-1, 1, 2) * np.clip(1.1 - np.abs(linear).sum(1), 0.1, None)
    affine = torch.tensor(np.column_stack([linear, shift]), dtype=torch.float32)
    return F.affine_grid(affine[None], [1, 1, side, side], align_corners=False)[0].permute(2, 0, 1)


def _recoloured(rgb: Tensor, changes: Changes, rng: np.random.Generator) -> Tensor:
    """Vary hue, saturation, white balance, gamma and noise; one crop in 20 turns grey."""
    if rng.random() < changes.swapped:
        rgb = rgb[rng.permutation(3)]
    gains = torch.tensor(np.exp(rng.normal(0, 0.12) + rng.normal(0, 0.05, 3)), dtype=torch.float32)
    rgb = rgb * gains[:, None, None]
    saturation = 0.0 if rng.random() < 0.05 else rng.uniform(0.65, 1.35)
    rgb = torch.lerp(rgb.mean(0, keepdim=True), rgb, saturation)
    if rng.random() < 0.15:
        rgb = rgb + torch.randn_like(rgb) * rng.uniform(0, 0.03)
    return rgb.clamp(1e-4, 1) ** math.exp(rng.normal(0, 0.18))
