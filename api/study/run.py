"""`study`: every variant, fitted to every image with every seed."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import batched, product
from pathlib import Path
from typing import Any

from tqdm import tqdm

from dpyseg.analysis.label_files import Label
from dpyseg.analysis.study import Study
from dpyseg.api.files.fingerprints import fingerprint
from dpyseg.api.files.hashes import cache_key
from dpyseg.api.files.study_folder import StudyFolder, open_study
from dpyseg.api.study.rows import Cell, study_of
from dpyseg.api.study.subjects import Images, Truths, identified, subjects_of
from dpyseg.api.study.tasks import Fitting, Preparation, Record, Subject
from dpyseg.api.study.variants import Variant, checked_variants
from dpyseg.api.workers import EagerMapper, Failure, can_fork, default_jobs, eager_workers
from dpyseg.inference.record import FitWarning
from dpyseg.models.tracing.structure import Program
from dpyseg.preprocessing import Data, Feature, ImageError, Superpixels, Watershed
from dpyseg.preprocessing.checks import check_count, check_seed, plain
from dpyseg.preprocessing.exclusion import exclusive
from dpyseg.preprocessing.pretrained import pretrained_features, with_pretrained
from dpyseg.preprocessing.vocabulary import check_methods

IMAGES_AT_ONCE = 128  # that wait in memory for their fits, at about 2 MB each
MOST_JOBS = 1024


def study(
    variants: Mapping[str, Program | Variant],
    images: Images,
    *,
    seeds: int = 3,
    held_out: str | None = None,
    truths: Truths | None = None,
    void: Sequence[Label] = (),
    superpixels: Superpixels = Watershed(),
    features: Sequence[Feature] | None = None,
    pretrained: bool | str = False,
    out: str | os.PathLike | None = None,
    client: Any = None,
    jobs: int | None = None,
    progress: bool = False,
    seed: int = 0,
) -> Study:
    """Fit each variant to each image with several seeds, and say which differences are real.

    Parameters
    ----------
    variants
        By name, a declaration or any Pyro program, or a `Variant` that also gives its guide.
    images
        Files, folders, arrays or PIL images, or a mapping from names to images. Each is
        preprocessed once, with words of its own. A `Data` is taken as it is, a scene at a time.
    seeds
        The number of fits of each variant to each image.
    held_out
        The name of a histogram or of values. Each fit is repeated with a fifth of the superpixels
        hidden, and scored on them. This ranks variants whose ELBOs do not compare.
    truths, void
        People's segmentations, for covering, PRI and VI: a folder of label files that are named
        as the images are, a truth for each image as in `learn`, or a mapping from their names.
    superpixels, features, pretrained
        As for `preprocess`.
    out
        A folder that gets each fit's row as soon as it is known, and at the end ``fits.csv``,
        ``differences.csv`` and ``report.html``. A later call makes only the fits that it lacks.
    client
        A Dask `Client`, or its scheduler's address. Its workers must see the image files.
    jobs
        Without a client, the number of local processes. On Linux the default is one a core.
        Elsewhere it is one, and a script that asks for more needs ``if __name__ == "__main__":``.
    progress
        Whether to show a progress bar.
    seed
        The first of the seeds, and that of the preprocessing.

    Warns
    -----
    FitWarning
        If any fit failed. Its row holds the error.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> from dpyseg.models import DPY, HPY
    >>> images = {"coffee": skimage.data.coffee(), "cat": skimage.data.chelsea()}
    >>> result = dpyseg.study({"dpy": DPY(), "hpy": HPY()}, images, seeds=1)
    >>> len(result.fits), result.ranking("elbo").index[0]
    (4, 'dpy')
    """
    named, path = checked_variants(variants), None if out is None else Path(out).absolute()
    seeds, seed, jobs = map(plain, (seeds, seed, jobs))
    check_count("seeds", seeds, 1000)
    check_seed(seed)
    check_seed(seed + seeds - 1)
    check_count("jobs", 1 if jobs is None else jobs, MOST_JOBS)
    check_methods(superpixels, features)
    if not (held_out is None or (isinstance(held_out, str) and held_out)):
        raise TypeError(f'held_out names a histogram, such as "colour", not {held_out!r}')
    subjects, added = subjects_of(images, truths, path), pretrained_features(pretrained)
    if held_out:
        own = superpixels.features if features is None else features
        _check_held_out(held_out, subjects, with_pretrained(superpixels, own, pretrained)[1])
    preprocessing = {"superpixels": superpixels, "features": features, "pretrained": pretrained}
    preparation = Preparation(preprocessing | {"seed": seed}, tuple(void))
    run = _Run(subjects, range(seed, seed + seeds), preparation, Fitting(named, held_out))
    with ExitStack() as stack:
        if path:
            run.resume(stack.enter_context(open_study(path)), cache_key(added, fitted=True))
        if missing := len(run.cells) - len(run.records):
            jobs = jobs or (default_jobs(missing, MOST_JOBS) if can_fork() else 1)
            with eager_workers(client, min(jobs, missing)) as mapper:
                run.complete(mapper, progress)
        records = {cell: run.records[cell] for cell in run.cells}
        result = study_of(records, named, held_out, run.copies)
        if run.folder:
            run.folder.finish(result)
    if failures := result.failures():
        warnings.warn("\n".join(failures), FitWarning, stacklevel=2)
    return result


def _check_held_out(name: str, subjects: Sequence[Subject], features: Sequence[Feature]) -> None:
    for source in (subject.source for subject in subjects):
        own = source[0].measurements if isinstance(source, Data) else [f.name for f in features]
        if name not in own:
            raise ValueError(f"the data has no histogram {name!r}, only {list(own)}")


class _Run:
    """The fits that a study consists of, and those of them that are done."""

    def __init__(
        self, subjects: list[Subject], seeds: range, preparation: Preparation, fitting: Fitting
    ) -> None:
        self.seeds, self.preparation, self.fitting = seeds, preparation, fitting
        self.subjects: list[Subject] = []
        self.records: dict[Cell, Record] = {}
        self.folder: StudyFolder | None = None
        #: For each image that repeats another and would count as new evidence, that one's name.
        self.copies: dict[str, str] = {}
        self._keys: dict[Cell, str] = {}
        self._by_content: dict[str, Subject] = {}
        for subject in subjects:
            self._add(subject)
        self.cells = [cell for subject in self.subjects for cell in self._cells_of(subject)]

    @exclusive()
    def _add(self, subject: Subject) -> None:
        try:
            subject, content = identified(subject)
        except ImageError as error:
            self._fail(subject, Failure(str(error), names_image=True))
        else:
            if (first := self._by_content.setdefault(content, subject)) is not subject:
                self.copies[subject.name] = first.name
                return
        self.subjects.append(subject)

    def _cells_of(self, subject: Subject) -> list[Cell]:
        pairs = product(self.fitting.variants, self.seeds)
        return [Cell(name, subject.name, seed) for name, seed in pairs]

    def _missing(self, subject: Subject) -> list[Cell]:
        return [cell for cell in self._cells_of(subject) if cell not in self.records]

    def _fail(self, subject: Subject, failure: Failure) -> None:
        source: Any = subject.source
        record = {"error": failure.message(source, subject.name)}
        self.records |= dict.fromkeys(self._missing(subject), record)

    @exclusive()
    def resume(self, folder: StudyFolder, software: str) -> None:
        """Take the fits that the folder holds. No key has a name in it, so names may change."""
        self.folder, variants, held_out = folder, self.fitting.variants, self.fitting.held_out
        settings = fingerprint((software, self.preparation, held_out))
        declared = {name: fingerprint(variant) for name, variant in variants.items()}
        for content, subject in self._by_content.items():
            for cell in self._cells_of(subject):
                key = fingerprint((settings, declared[cell.variant], content, cell.seed))
                self._keys[cell] = key
                if record := folder.recall(key):
                    self.records[cell] = record
        description = {"variants": {name: repr(variant) for name, variant in variants.items()}}
        folder.begin(
            fingerprint([(*cell, self._keys.get(cell)) for cell in self.cells]),
            description | {"seeds": list(self.seeds), "held_out": held_out},
        )

    def complete(self, mapper: EagerMapper, progress: bool) -> None:
        """A failed fit is not stored, since its cause may pass, and so is tried again next time."""
        with tqdm(total=len(self.cells), unit="fit", disable=not progress) as bar:
            for subjects in batched(filter(self._missing, self.subjects), IMAGES_AT_ONCE):  # noqa: B911
                bar.update(len(self.records) - bar.n)
                packed = dict(self._prepared(mapper, subjects))
                cells = [cell for subject in subjects for cell in self._missing(subject)]
                tasks = [(packed[cell.image], cell.variant, cell.seed) for cell in cells]
                for number, found in mapper(self.fitting, tasks):
                    record = {"error": found.cause} if isinstance(found, Failure) else found
                    self.records[cells[number]] = record
                    if self.folder and "error" not in record:
                        self.folder.keep(self._keys[cells[number]], record)
                    bar.update()
            bar.update(len(self.records) - bar.n)

    def _prepared(
        self, mapper: EagerMapper, subjects: Sequence[Subject]
    ) -> Iterator[tuple[str, bytes]]:
        for number, found in mapper(self.preparation, subjects):
            if isinstance(found, Failure):
                self._fail(subjects[number], found)
            else:
                yield subjects[number].name, found
