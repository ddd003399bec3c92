"""The stages of `discover`, as the driver runs them."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from dpyseg import tasks
from dpyseg.inference.local import check_shareable, shared_prior
from dpyseg.inference.stochastic import Progress, Schedule
from dpyseg.models.hierarchical import HierarchicalModel
from dpyseg.preprocessing import Feature, ImageError, Superpixels, Vocabulary
from dpyseg.preprocessing.reading import ImageSource
from dpyseg.preprocessing.vocabulary import EXAMPLE_IMAGES
from dpyseg.workers import Mapper, alone
from dpyseg.workspace import Item, Scenes, cached, key_of, load_checkpoint, save_checkpoint


class Job:
    """Hands per-image tasks to a mapper, and combines what they return."""

    def __init__(self, mapper: Mapper, cache: Path, seed: int, progress: bool) -> None:
        self.mapper, self.cache, self.seed, self.progress = mapper, cache, seed, progress
        self.errors: dict[str, str] = {}

    def each(
        self, stage: str, function: Callable[[Any], Any], items: Sequence[Any]
    ) -> Iterator[Any]:
        yield from tqdm(
            self.mapper(function, items), stage, len(items), unit="image", disable=not self.progress
        )

    def identify(self, named: Mapping[str, ImageSource]) -> list[Item]:
        found = self.mapper(tasks.identify, list(named.items()))
        return [item for name, item in zip(named, found, strict=True) if self._readable(name, item)]

    def scenes(
        self, items: list[Item], superpixels: Superpixels, features: tuple[Feature, ...]
    ) -> Scenes:
        """Learn the vocabulary, unless it is cached."""
        # Choosing examples by their hashes keeps most choices when a few images come or go.
        ranked = sorted(items, key=lambda item: item.digest)
        digests = [item.digest for item in ranked[:EXAMPLE_IMAGES]]

        def learn() -> dict[str, Any]:
            for first in range(0, len(ranked), EXAMPLE_IMAGES):
                examples = ranked[first : first + EXAMPLE_IMAGES]
                found = self.each(
                    "Words", partial(tasks.sample, features, len(examples), self.seed), examples
                )
                samples = [
                    s
                    for item, s in zip(examples, found, strict=True)
                    if self._readable(item.name, s)
                ]
                if samples:
                    return dict(
                        Vocabulary.learn(
                            superpixels, features, samples, np.random.default_rng(self.seed)
                        ).centres
                    )
            raise ImageError(f"no image could be read: {next(iter(self.errors.values()))}")

        centres = cached(self.cache / f"words-{key_of(features, self.seed, digests)}.npz", learn)
        words = hashlib.sha256(
            b"".join(values.tobytes() for values in centres.values())
        ).hexdigest()
        return Scenes(
            self.cache / f"scenes-{key_of(superpixels, features, words)}",
            Vocabulary(superpixels, features, centres),
        )

    def prepare(self, items: list[Item], scenes: Scenes) -> list[Item]:
        """Fill the cache, and return the images that could be read."""
        found = self.each("Preprocessing", partial(tasks.prepare, scenes), items)
        return [
            item
            for item, error in zip(items, found, strict=True)
            if self._readable(item.name, error)
        ]

    def train(
        self, items: list[Item], scenes: Scenes, model: HierarchicalModel, schedule: Schedule
    ) -> Progress:
        """Take the global steps that the checkpoint has not already taken."""
        key = key_of(
            scenes.folder.name, model, schedule, [item.digest for item in items], fitted=True
        )
        checkpoint = self.cache / f"checkpoint-{key}.npz"
        state = load_checkpoint(checkpoint) or self._begin(items, scenes, model, schedule)
        done = len(state.history)
        for number in tqdm(
            range(done, schedule.batches),
            "Categories",
            schedule.batches,
            initial=done,
            unit="batch",
            disable=not self.progress,
        ):
            epoch, members = schedule.batch(number)
            visit = partial(tasks.visit, scenes, model, state.shared, self.seed, epoch)
            batch = list(self.mapper(visit, [items[index] for index in members]))
            with alone():
                state = state.advanced(batch, model.truncation, schedule)
            save_checkpoint(checkpoint, state)
        return state

    def _begin(
        self, items: list[Item], scenes: Scenes, model: HierarchicalModel, schedule: Schedule
    ) -> Progress:
        sample = schedule.sample()
        found = self.each(
            "Regions", partial(tasks.survey, scenes, model, self.seed), [items[i] for i in sample]
        )
        regions = dict(zip(sample, found, strict=True))
        with alone():
            totals = torch.cat(list(regions.values())).sum(0) * (len(items) / len(sample))
            prior = shared_prior(model, check_shareable(model, scenes(items[0])), totals)
            return Progress.begin(prior, regions, model.truncation, schedule)

    def _readable(self, name: str, result: object) -> bool:
        if isinstance(result, ImageError):
            self.errors[name] = str(result)
        return not isinstance(result, ImageError)
