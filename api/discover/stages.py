"""The stages of `discover`, as the driver runs them."""

import hashlib
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from dpyseg.api.discover import tasks
from dpyseg.api.discover.cache import (
    NamedImage,
    SceneCache,
    cached,
    load_checkpoint,
    save_checkpoint,
)
from dpyseg.api.discover.methods import Methods
from dpyseg.api.files.folder import ResultFolder
from dpyseg.api.files.hashes import cache_key
from dpyseg.api.labeller import Labeller
from dpyseg.api.workers import Failure, Mapper, attempt
from dpyseg.inference.minibatch.global_step import Schedule, TrainingState
from dpyseg.inference.minibatch.local_step import check_shareable, shared_prior
from dpyseg.models.hierarchical import HierarchicalModel
from dpyseg.models.isolation import single_threaded
from dpyseg.models.tracing.structure import Structure
from dpyseg.preprocessing import ImageError, Palette, Vocabulary
from dpyseg.preprocessing.images.reading import name_of
from dpyseg.preprocessing.palette import distinct_words
from dpyseg.preprocessing.vocabulary import EXAMPLE_IMAGES, Descriptors, check_lengths


class _LostImages(Exception):
    """A stage lacks some of its images, so its result would depend on chance."""


class Stages:
    """Hands per-image tasks to a mapper, and combines what they return."""

    def __init__(self, mapper: Mapper, cache: Path, seed: int, progress: bool) -> None:
        self.mapper, self.cache, self.seed, self.progress = mapper, cache, seed, progress
        self.errors: dict[str, str] = {}

    def each(
        self, stage: str, task: Callable[[NamedImage], Any], items: Sequence[NamedImage]
    ) -> Iterator[tuple[NamedImage, Any]]:
        """Each image with what a task gives for it. One for which it fails goes into `errors`."""
        quiet = not (self.progress and stage)
        bar = tqdm(self.mapper(task, items), stage, len(items), unit="image", disable=quiet)
        for result, item in zip(bar, items, strict=True):
            if isinstance(result, Failure):
                self.errors[item.name] = result.message(item.source, item.name)
            else:
                yield item, result

    def usable(self, items: Sequence[NamedImage]) -> list[NamedImage]:
        """The images for which nothing has failed so far."""
        if good := [item for item in items if item.name not in self.errors]:
            return good
        raise ImageError(f"no image could be read: {next(iter(self.errors.values()))}")

    def scenes(self, items: list[NamedImage], methods: Methods) -> SceneCache:
        """Learn the vocabulary, unless it is cached."""
        superpixels, features, size = methods
        # Choosing examples by their hashes keeps most choices when a few images come or go.
        examples = sorted(self.usable(items), key=lambda item: item.digest)[:EXAMPLE_IMAGES]

        def learn() -> dict[str, Any]:
            task = partial(tasks.sample, methods, len(examples), self.seed)
            samples, rng = self._all("Words", task, examples), np.random.default_rng(self.seed)
            self._check_alike(examples, samples)
            return dict(Vocabulary.learn(superpixels, features, samples, rng).centres)

        key = cache_key(features, size, self.seed, [item.digest for item in examples])
        try:
            centres = cached(self.cache / f"words-{key}.npz", learn)
        except _LostImages:
            return self.scenes(items, methods)
        # A palette that has found no small things says nothing, and would only cost time.
        palettes = (f for f in features if isinstance(f, Palette))
        idle = [f for f in palettes if distinct_words(centres[f.name]) < 2]
        features = tuple(f for f in features if f not in idle) or features
        centres = {f.name: centres[f.name] for f in features}
        words = hashlib.sha256(b"".join(x.tobytes() for x in centres.values())).hexdigest()
        folder = self.cache / f"scenes-{cache_key(superpixels, features, size, words)}"
        return SceneCache(folder, Vocabulary(superpixels, features, centres, size))

    def train(
        self, items: list[NamedImage], scenes: SceneCache, model: HierarchicalModel, plan: Schedule
    ) -> TrainingState:
        """Learn the categories. If an image is lost on the way, begin again without it."""
        while True:
            items = self.usable(items)
            with suppress(_LostImages):
                return self._train(items, scenes, model, replace(plan, images=len(items)))

    def label(
        self,
        items: list[NamedImage],
        task: Callable[[dict[str, Any] | None, NamedImage], Any],
        labeller: Labeller,
        folder: ResultFolder | None,
        request: str,
    ) -> list[tasks.LabelledImage]:
        """Label each image. A folder first gets the model, and then the missing labels.

        The task takes the start of an image's record, if there is a folder, and the image.
        """
        items, record, wanted = self.usable(items), None, set()
        if folder:
            digest = folder.write_model(labeller, request)
            folder.name_classes(labeller.classes)
            record = {"key": cache_key(request, digest), "model_digest": digest}
            sources = {item.name: item.source for item in items}
            digests = {item.name: item.digest for item in items}
            wanted = set(folder.plan(sources, record["key"], digests.get))
            for number, item in enumerate(items):
                if item.name not in wanted and (known := folder.record(item.name)):
                    items[number] = item._replace(assignments=known.get("assignments", ""))
        found = []
        for item, (labelled, result) in self.each("Labels", partial(task, record), items):
            found.append(labelled)
            if folder and item.name in wanted:
                folder.store(item.name, result)
        return found

    def _train(
        self,
        items: list[NamedImage],
        scenes: SceneCache,
        model: HierarchicalModel,
        schedule: Schedule,
    ) -> TrainingState:
        """Take the global steps that the checkpoint has not already taken."""
        digests = [item.digest for item in items]
        key = cache_key(scenes.folder.name, model, schedule, digests, fitted=True)
        checkpoint = self.cache / f"checkpoint-{key}.npz"
        with single_threaded():
            structure = check_shareable(model, scenes(items[0]))
            saved = load_checkpoint(
                checkpoint, structure.images[0].blocks, model.category_truncation
            )
        state = saved or self._begin(items, scenes, model, structure, schedule)
        done, total, quiet = len(state.history), schedule.batches, not self.progress
        for number in tqdm(range(done, total), "Categories", total, initial=done, disable=quiet):
            epoch, members = schedule.batch(number)
            visit = partial(tasks.visit, scenes, model, state.shared, self.seed, epoch)
            batch = self._all("", visit, [items[index] for index in members])
            with single_threaded():
                state = state.advanced(batch, model.truncation, schedule)
            save_checkpoint(checkpoint, state)
        return state

    def _begin(
        self,
        items: list[NamedImage],
        scenes: SceneCache,
        model: HierarchicalModel,
        structure: Structure,
        schedule: Schedule,
    ) -> TrainingState:
        sample = schedule.sample()
        survey = partial(tasks.survey, scenes, model, self.seed)
        found = self._all("Regions", survey, [items[index] for index in sample])
        regions = dict(zip(sample, found, strict=True))
        with single_threaded():
            totals = torch.cat(list(regions.values())).sum(0) * (len(items) / len(sample))
            prior = shared_prior(structure, totals)
            return TrainingState.begin(prior, regions, model.truncation, schedule)

    def _check_alike(self, items: list[NamedImage], samples: list[Descriptors]) -> None:
        """Give up the images whose bands are not as many as most of the others'."""
        lengths = [tuple(x.shape[1] for x in own.values()) for own in samples]
        usual = samples[lengths.index(statistics.mode(lengths))]
        for item, own in zip(items, samples, strict=True):
            if problem := attempt(partial(check_lengths, usual, own), name_of(item.source)):
                self.errors[item.name] = problem.message(item.source, item.name)
        if len(set(lengths)) > 1:
            raise _LostImages

    def _all(self, stage: str, task: Callable[[Any], Any], items: list[NamedImage]) -> list[Any]:
        results = [result for _, result in self.each(stage, task, items)]
        if len(results) < len(items):
            raise _LostImages
        return results
