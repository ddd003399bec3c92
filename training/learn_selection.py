"""Learn the settings of `select` from the `train` split of BSDS500, and print them.

    python training/learn_selection.py BSDS500_FOLDER [--pretrained]

Copy the result into `models/object_layers.py`, and learn it again whenever a contour network
changes. An image's object is the largest segment that hardly touches the frame, in the two coarsest
of people's segmentations. A simulated person clicks on it, at the deepest point of the largest
error, and Adam raises a smooth IoU after every click, through the steps that SVI takes.

The networks were trained on these images, so each is transposed and turned, which they never saw.
"""

import argparse
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.ndimage import binary_erosion
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_flatten, tree_unflatten

from dpyseg.analysis.clicking import box_around, next_correction
from dpyseg.analysis.evaluation import read_segmentations
from dpyseg.api.selection import Selection, checked, gather
from dpyseg.inference.selection import STEPS, ObjectTerms
from dpyseg.models.selection import Clicks, Closeness, ObjectLayer
from dpyseg.preprocessing import Picture, read_image
from dpyseg.preprocessing.canvas import LEVELS, Canvas

EPOCHS, BATCH, RATE = 6, 4, 0.06
MOST_CLICKS, GOOD_IOU = 10, 0.9
PIXELS = 5000  # of an image, on which the loss is measured
BOX_SHARE = 0.3  # of the visits, which begin with a box
#: These may be negative. All others are learned as logarithms.
SIGNED = ("mean", "box_mean", "rim")

START = ObjectLayer(
    terms=(
        Closeness(0.2, 3.0, place=5.0, embedding=1.0, colour=0.1, patches=1.0),
        Closeness(0.07, 4.0, place=3.0, embedding=0.2, colour=4.0, patches=0.3),
        Closeness(0.14, 3.0, place=80.0, embedding=0.05, colour=0.2, patches=0.1),
    ),
    groups=(0.08,) * len(LEVELS),
    group_frame=5.0,
    mean=-0.3,
    box_mean=0.6,
    box_frame=0.7,
    box_leak=1.5,
    noise=0.08,
    doubt=0.12,
    weights={"colour_words": 1.0, "embedding_words": 0.25, "patches_words": 0.25},
    concentration=1.0,
    bond=2.0,
    sharpness=2.5,
    rim=0.5,
    temperature=1.0,
)


class Settings:
    """An `ObjectLayer` as one vector of unconstrained numbers."""

    def __init__(self, layer: ObjectLayer) -> None:
        fields = asdict(layer)
        numbers, self._layout = tree_flatten(fields)
        signs = [name in SIGNED for name, own in fields.items() for _ in tree_flatten(own)[0]]
        self._signed, values = torch.tensor(signs), torch.tensor(numbers)
        self.vector = torch.where(self._signed, values, values.log()).requires_grad_()

    def layer(self, plain: bool = False) -> ObjectLayer:
        values = torch.where(self._signed, self.vector, self.vector.exp())
        numbers = [float(f"{x:.3g}") for x in values.tolist()] if plain else values.unbind()
        fields = tree_unflatten(numbers, self._layout)
        return ObjectLayer(**fields | {"terms": tuple(Closeness(**x) for x in fields["terms"])})


def object_in(people: list[np.ndarray]) -> np.ndarray | None:
    found = []
    for labels in sorted(people, key=np.max)[:2]:
        for mask in (labels == own for own in np.unique(labels)):
            on_frame = mask[[0, -1]].sum() + mask[:, [0, -1]].sum()
            if 0.025 < mask.mean() < 0.5 and on_frame < 0.2 * (mask & ~binary_erosion(mask)).sum():
                found.append(mask)
    return max(found, key=np.sum, default=None)


def session(layer: ObjectLayer, canvas: Canvas, truth: np.ndarray, box: Any) -> list[Clicks]:
    """What has been said after each click, until the object is good enough."""
    points: tuple[list, list] = [], []
    states: list[Clicks] = []
    mask = np.zeros_like(truth)
    while len(states) < MOST_CLICKS:
        if (states or box is None) and (click := next_correction(mask, truth)):
            points[not truth[click]].append(click)
        said = gather(canvas, *checked(canvas.scene, *points, box))
        states.append(said.clicks)
        mask = Selection.of(layer, said, None).mask
        if len(states) > 1 and (mask & truth).sum() >= GOOD_IOU * (mask | truth).sum():
            break
    return states


def pixel_log_odds(layer: ObjectLayer, states: list[Clicks], pixels: np.ndarray) -> Tensor:
    """(states, pixels), with gradients, and before the temperature."""
    rows, blend = [], states[0].canvas.blend[pixels]
    for clicks in states:
        terms = ObjectTerms.of(layer, clicks)
        log_odds = terms.prior
        for _ in range(STEPS):
            log_odds = terms.best_log_odds(log_odds, terms.best_words(log_odds))
        rows.append(log_odds)
    weights = torch.from_numpy(blend.data).view(len(pixels), -1)
    sources = torch.from_numpy(blend.indices).view(len(pixels), -1)
    return (torch.stack(rows)[:, sources] * weights).sum(-1) + layer.rim


def learn(examples: list[tuple[Canvas, np.ndarray]], seed: int) -> ObjectLayer:
    rng, settings = np.random.default_rng(seed), Settings(START)
    optimiser = torch.optim.Adam([settings.vector], RATE, (0.8, 0.95))
    order = np.concatenate([rng.permutation(len(examples)) for _ in range(EPOCHS)])
    sessions, seen = {}, {}
    for visit, number in enumerate(order, 1):
        canvas, truth = examples[number]
        if (visit - 1) // len(examples) % 2 == 0:
            box = box_around(truth, rng.uniform(0, 0.1)) if rng.random() < BOX_SHARE else None
            sessions[number] = session(settings.layer(plain=True), canvas, truth, box)
        pixels = rng.integers(truth.size, size=PIXELS)
        wanted = torch.from_numpy(truth.ravel()[pixels]).float()
        log_odds = pixel_log_odds(settings.layer(), sessions[number], pixels)
        found = torch.sigmoid(1.5 * log_odds)
        iou = (found * wanted).sum(1) / (found + wanted - found * wanted).sum(1)
        ((1.05 - iou).log().sum() / BATCH).backward()
        seen[number] = log_odds.detach()[:3].flatten(), wanted.repeat(len(log_odds[:3]))
        if visit % BATCH == 0:
            optimiser.param_groups[0]["lr"] = RATE * min(1, 2.02 - 2 * visit / len(order))
            torch.nn.utils.clip_grad_norm_([settings.vector], 3)
            optimiser.step()
            optimiser.zero_grad()
        if visit % len(examples) == 0:
            print(f"epoch {visit // len(examples)} of {EPOCHS}", file=sys.stderr)
    log_odds, wanted = map(torch.cat, zip(*seen.values(), strict=True))
    temperature = min(
        np.arange(1, 12, 0.25).tolist(),
        key=lambda x: F.binary_cross_entropy_with_logits(log_odds / x, wanted).item(),
    )
    return replace(settings.layer(plain=True), temperature=temperature)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bsds500", type=Path, help="the folder with images/ and groundTruth/")
    parser.add_argument("--pretrained", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    options, examples = parser.parse_args(), []
    for path in sorted((options.bsds500 / "images/train").glob("*.jpg")):
        people = read_segmentations(options.bsds500 / "groundTruth/train" / f"{path.stem}.mat")
        if (truth := object_in(people)) is not None:
            rgb, truth = (x.swapaxes(0, 1)[::-1, ::-1].copy() for x in (read_image(path), truth))
            examples.append((Canvas.of(Picture.read(rgb), options.pretrained), truth))
    if not examples:
        raise SystemExit(f"{options.bsds500}: no images in images/train")
    print(learn(examples, options.seed))


if __name__ == "__main__":
    main()
