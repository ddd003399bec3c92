"""What a worker does for a study: preprocess one image, or make and score one fit."""

import pickle
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dpyseg.analysis.footing import Caveats, Labellings, scored_tables
from dpyseg.analysis.held_out import held_out_score
from dpyseg.analysis.label_files import Label, Truth
from dpyseg.analysis.metrics import Scores
from dpyseg.api.files.hashes import unchanged
from dpyseg.api.learning import LabelledImage, read_people
from dpyseg.api.segmentation import Segmentation
from dpyseg.api.segmentation_fit import SegmentationFit
from dpyseg.api.study.variants import Variant
from dpyseg.api.workers import Failure
from dpyseg.preprocessing import Data, ImageError, preprocess
from dpyseg.preprocessing.images.reading import ImageSource, read_pixels

#: The columns of one fit's row and, under "tables", what its ELBO is a probability of.
Record = dict[str, Any]


class Subject(NamedTuple):
    """One image of a study."""

    name: str
    source: ImageSource | Data
    truth: Truth | None = None
    #: Hashes of the files as they were when the keys of their fits were made.
    digests: tuple[tuple[Any, str], ...] = ()


@dataclass(frozen=True)
class Preparation:
    preprocessing: Mapping[str, Any]  #: the keywords of `preprocess`
    void: Sequence[Label]

    def __call__(self, subject: Subject) -> bytes | Failure:
        """A `LabelledImage`, pickled once for all its fits. It travels, and is never stored."""
        try:
            with ExitStack() as checks:
                for file, digest in subject.digests:
                    checks.enter_context(unchanged(file, digest))
                image = self._labelled(subject)
        except Exception as error:  # a user's own feature may raise anything
            return Failure(describe(error), names_image=isinstance(error, ImageError))
        return pickle.dumps(image)

    def _labelled(self, subject: Subject) -> LabelledImage:
        data = subject.source
        if not isinstance(data, Data):
            data = preprocess(read_pixels(data), **self.preprocessing)
        scene, people = data[0], []
        if subject.truth is not None:
            people = read_people("it", scene.input_size, scene.mask, subject.truth, self.void)
        # No fit reads the vocabulary, whose features may be a user's own, and refuse to be pickled.
        return LabelledImage.of(Data([scene]), people)


@dataclass(frozen=True)
class Fitting:
    variants: Mapping[str, Variant]
    held_out: str | None

    def __call__(self, task: tuple[bytes, str, int]) -> Record:
        """Whatever was measured before an error is kept beside it."""
        packed, name, seed = task
        image, variant, record = pickle.loads(packed), self.variants[name], Record()
        try:
            fit = SegmentationFit.solve(variant.model, image.data, variant.options(seed))
            if not np.isfinite(fit.elbo):
                raise FloatingPointError(f"its ELBO is {fit.elbo}")
            record |= _measured(fit, image)
            if self.held_out:
                # By words even under a Poisson likelihood, so that all variants have one unit.
                per_word = self.held_out in image.data[0].counts
                record["held_out"] = held_out_score(fit, self.held_out, seed, per_word)
        except Exception as error:  # so may a user's own model
            record["error"] = ("no held-out score: " if record else "") + describe(error)
        return record


def _measured(fit: SegmentationFit, image: LabelledImage) -> Record:
    record: Record = {"elbo": fit.elbo, "elbo_error": fit.elbo_error, "seconds": fit.seconds}
    record |= {"steps": len(fit.history), "converged": bool(fit.converged)}
    record |= (
        Caveats.of(fit)._asdict()
        | Labellings.of(fit)._asdict()
        | {"notes": "; ".join(fit.notes) or None}
    )
    if fit.responsibilities:
        regions = fit.assignments[0]
        record["regions"] = len(np.unique(regions))
        segments = Segmentation(fit).assignments
        record["segments"] = int(segments.max()) + 1
        if image.people:
            means = np.mean(image.scores(segments), 0).tolist()
            record |= dict(zip(Scores._fields, means, strict=True))
    return record | {"tables": scored_tables(fit)}


def describe(error: Exception) -> str:
    """One line. dpyseg's own errors are sentences, and others need their class to make sense."""
    line = next(iter(str(error).strip().splitlines()), "")
    plain = line and isinstance(error, ValueError)
    return line if plain else f"{type(error).__name__}: {line}".removesuffix(": ")
