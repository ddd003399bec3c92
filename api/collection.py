"""Categories that have been learned, ready to label new images."""

import hashlib
import os
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dpyseg.archive import write_archive
from dpyseg.declarations import to_json, vocabulary_parts
from dpyseg.fitting import Fit
from dpyseg.inference.categories import Shared
from dpyseg.inference.local import fit_locally
from dpyseg.inference.options import Options
from dpyseg.inference.solution import solution_of
from dpyseg.models.hierarchical import HierarchicalModel
from dpyseg.models.randomness import seeded
from dpyseg.preprocessing import Data, Vocabulary, preprocess
from dpyseg.preprocessing.reading import ImageError, ImageSource, read_pixels
from dpyseg.workers import alone


def digest_of(image: ImageSource) -> str:
    """Identifies an image by its content."""
    if not isinstance(image, str | os.PathLike):
        pixels = read_pixels(image)
        mask = b"" if pixels.mask is None else pixels.mask.tobytes()
        return hashlib.sha256(
            repr(pixels.rgb.shape).encode() + pixels.rgb.tobytes() + mask
        ).hexdigest()
    try:
        with Path(image).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise ImageError(f"{image}: {error.strerror}") from error


def seed_of(seed: int, digest: str, epoch: int | None = None) -> int:
    """The seed of one visit to one image, whichever process makes it."""
    return int(hashlib.sha256(f"{seed} {digest} {epoch}".encode()).hexdigest()[:15], 16)


@dataclass(frozen=True, eq=False)
class Collection:
    """What images share: a model, its vocabulary, and the posterior of its categories."""

    model: HierarchicalModel
    vocabulary: Vocabulary
    shared: Shared = field(repr=False)
    seed: int = 0

    def label(self, image: ImageSource, mask: np.ndarray | None = None) -> np.ndarray:
        """(H, W): the category of each pixel of an image, in this collection's ids."""
        pixels = read_pixels(image, mask)
        fit = self.fit(pixels)
        return fit.data[0].paint(fit.class_probs()[0].argmax(1), pixels.rgb)

    def fit(self, image: ImageSource) -> Fit:
        """Fit one image's regions with the categories held as they are."""
        with alone():
            return self.fit_data(preprocess(image, vocabulary=self.vocabulary))

    def fit_data(self, data: Data) -> Fit:
        """As `fit`, for one image that is already preprocessed."""
        started, seed = time.perf_counter(), self.seed
        run = fit_locally(self.model, self.shared, data, seed)
        with seeded(seed):
            return Fit(**vars(solution_of(run, [run], self.model, Options(seed=seed), started)))

    def save(self, path: str | os.PathLike) -> None:
        """Write one file, which `dpyseg.load` reads."""
        header, arrays = vocabulary_parts(self.vocabulary)
        header |= {
            "kind": "collection",
            "model": to_json(self.model),
            "seed": int(self.seed),
            "sizes": self.shared.sizes,
        }
        write_archive(
            path, header, arrays | {"words": self.shared.words, "sticks": self.shared.sticks}
        )
