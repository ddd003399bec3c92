"""The stages of `discover`, as the driver runs them."""

import hashlib
from collections.abc import Callable, Sequence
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
from dpyseg.api.files.hashes import cache_key
from dpyseg.api.workers import Mapper
from dpyseg.inference.minibatch.global_step import Schedule, TrainingState
from dpyseg.inference.minibatch.local_step import check_shareable, shared_prior
from dpyseg.models.hierarchical import HierarchicalModel
from dpyseg.models.isolation import single_threaded
from dpyseg.preprocessing import Feature, ImageError, Superpixels, Vocabulary
from dpyseg.preprocessing.vocabulary import EXAMPLE_IMAGES


class Stages:
    """Hands per-image tasks to a mapper, and combines what they return."""

    def __init__(self, mapper: Mapper, cache: Path, seed: int, progress: bool) -> None:
        self.mapper, self.cache, self.seed, self.progress = mapper, cache, seed, progress
        self.errors: dict[str, str] = {}

    def each(self, stage: str, task: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """What a task gives for each image that can be read. The others go into `errors`."""
        done, results = self.mapper(partial(_or_error, task), items), []
        bar = tqdm(done, stage, len(items), unit="image", disable=not (self.progress and stage))
        for result, (name, *_) in zip(bar, items, strict=True):
            if isinstance(result, ImageError):
                self.errors[name] = str(result)
            else:
                results.append(result)
        return results

    def scenes(
        self, items: list[NamedImage], superpixels: Superpixels, features: tuple[Feature, ...]
    ) -> SceneCache:
        """Learn the vocabulary, unless it is cached."""
        # Choosing examples by their hashes keeps most choices when a few images come or go.
        ranked = sorted(items, key=lambda item: item.digest)
        digests = [item.digest for item in ranked[:EXAMPLE_IMAGES]]

        def learn() -> dict[str, Any]:
            for first in range(0, len(ranked), EXAMPLE_IMAGES):
                examples = ranked[first : first + EXAMPLE_IMAGES]
                task = partial(tasks.sample, features, len(examples), self.seed)
                if samples := self.each("Words", task, examples):
                    rng = np.random.default_rng(self.seed)
                    return dict(Vocabulary.learn(superpixels, features, samples, rng).centres)
            raise ImageError(f"no image could be read: {next(iter(self.errors.values()))}")

        centres = cached(self.cache / f"words-{cache_key(features, self.seed, digests)}.npz", learn)
        words = hashlib.sha256(b"".join(x.tobytes() for x in centres.values())).hexdigest()
        folder = self.cache / f"scenes-{cache_key(superpixels, features, words)}"
        return SceneCache(folder, Vocabulary(superpixels, features, centres))

    def train(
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
        state = load_checkpoint(checkpoint) or self._begin(items, scenes, model, schedule)
        done, total, quiet = len(state.history), schedule.batches, not self.progress
        for number in tqdm(range(done, total), "Categories", total, initial=done, disable=quiet):
            epoch, members = schedule.batch(number)
            visit = partial(tasks.visit, scenes, model, state.shared, self.seed, epoch)
            batch = list(self.mapper(visit, [items[index] for index in members]))
            with single_threaded():
                state = state.advanced(batch, model.truncation, schedule)
            save_checkpoint(checkpoint, state)
        return state

    def _begin(
        self,
        items: list[NamedImage],
        scenes: SceneCache,
        model: HierarchicalModel,
        schedule: Schedule,
    ) -> TrainingState:
        sample = schedule.sample()
        survey = partial(tasks.survey, scenes, model, self.seed)
        found = self.each("Regions", survey, [items[index] for index in sample])
        regions = dict(zip(sample, found, strict=True))
        with single_threaded():
            totals = torch.cat(list(regions.values())).sum(0) * (len(items) / len(sample))
            prior = shared_prior(model, check_shareable(model, scenes(items[0])), totals)
            return TrainingState.begin(prior, regions, model.truncation, schedule)


def _or_error(task: Callable[[Any], Any], item: Any) -> Any:
    try:
        return task(item)
    except ImageError as error:
        return error
