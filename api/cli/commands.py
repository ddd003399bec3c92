"""What the subcommands do. Each takes its options by name, and returns the exit status."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from dpyseg.analysis.comparison import check_request, compare
from dpyseg.analysis.pictures import overlay
from dpyseg.api.cli.batch import Batch, Files, Outcome
from dpyseg.api.cli.extras import Extras
from dpyseg.api.files.companions import Companions
from dpyseg.api.files.declarations import to_json
from dpyseg.api.files.finding import find_images
from dpyseg.api.files.hashes import cache_key
from dpyseg.api.files.layout import Entry
from dpyseg.api.files.markers import Legend
from dpyseg.api.files.masks import read_mask
from dpyseg.api.files.sources import ImageFile
from dpyseg.api.loading import load
from dpyseg.api.presets import PRESETS, Preset, chosen_preset, default_preset
from dpyseg.api.segmentation_fit import SegmentationFit
from dpyseg.api.segmenting import segment
from dpyseg.api.study.variants import BUILT_IN, with_settings
from dpyseg.api.tiling.grid import needs_tiles
from dpyseg.api.tiling.result import TiledSegmentation, needs_one_fit
from dpyseg.api.tiling.run import Resources, TileRun
from dpyseg.inference.nested_levels import checked_details
from dpyseg.inference.record import FitWarning
from dpyseg.models import DPY, Model
from dpyseg.preprocessing import (
    ImageError,
    NormalizedCuts,
    StepWatershed,
    TextureWatershed,
    Watershed,
    preprocess,
)
from dpyseg.preprocessing.checks import check_device, check_seed
from dpyseg.preprocessing.images.reading import Pixels
from dpyseg.preprocessing.images.windows import Windows
from dpyseg.preprocessing.pretrained import pretrained_features

SUPERPIXELS = {
    "watershed": Watershed,
    "ncut": NormalizedCuts,
    "steps": StepWatershed,
    "texture": TextureWatershed,
}
_METHOD_NAMES: dict[type, str] = {method: name for name, method in SUPERPIXELS.items()}


def segment_files(
    inputs: Sequence[Path],
    out: Path,
    uncertainty: bool,
    table: bool,
    levels: Sequence[float],
    mask: Path | None,
    markers: Path | None,
    exhaustive: bool,
    jobs: int | None,
    device: str,
    model: Path | None,
    client: str | None = None,
    **settings: Any,
) -> int:
    check_seed(settings["seed"])
    declared = None if model is None else model_in(model)
    source = {} if model is None else {"model": str(model)}
    usual = _preset_for(declared, settings, spectral=False)  # bad settings fail before any work
    details = sorted(set(checked_details(usual.model, levels))) if levels else []
    extras = Extras(uncertainty, table, tuple(details))
    companions = [] if mask is None else [Companions("mask", mask, read_mask)]
    legend = None if markers is None else _legend_of(markers, inputs, out)
    if markers and legend:
        companions.append(Companions("markers", markers, legend.read, optional=not exhaustive))
        settings["exhaustive"] = exhaustive
    elif exhaustive:
        raise ValueError("--exhaustive needs --markers")
    work = _Segmenter(declared, extras, settings, source, check_device(device))
    features = pretrained_features(settings["pretrained"])
    key = cache_key(
        to_json(declared), settings, extras, features, legend and legend.colours(), fitted=True
    )
    batch = Batch(work, key, extras.kinds, companions=companions, tiling=work)
    return batch.run(inputs, out, jobs if device == "cpu" else jobs or 1, client)


def _legend_of(markers: Path, inputs: Sequence[Path], out: Path) -> Legend:
    """A colour has the same id in every image."""
    files = Companions("markers", markers, Path).files(find_images(inputs, out))
    return Legend.of(files.values())


def model_in(path: Path | None) -> Model:
    """The declaration that `--model` names."""
    model = DPY() if path is None else load(path)
    if not isinstance(model, Model):
        raise ValueError(f"{path} holds no model of its own: make one with dpyseg learn")
    return model


def _preset_for(model: Model | None, settings: dict[str, Any], spectral: bool) -> Preset:
    own = {name: settings[name] for name in ("detail", "working_size", "smallest")}
    method = settings["superpixels"] and SUPERPIXELS[settings["superpixels"]]()
    return chosen_preset(settings["preset"], spectral, model=model, superpixels=method, **own)


def presets_files() -> int:
    print("\n\n".join(f"{name} = {preset}" for name, preset in PRESETS.items()))
    return 0


@dataclass(frozen=True)
class _Segmenter:
    """The work of `segment_files` on one image, whole or in tiles."""

    model: Model | None
    extras: Extras
    settings: dict[str, Any]
    source: dict[str, str]  #: of the model, for the summary
    device: Any

    def __call__(self, pixels: Pixels, markers: np.ndarray | None = None) -> Outcome:
        preset, settings = self._preset(pixels.spectral), self.settings
        options = {x: settings[x] for x in ("pretrained", "seed", "exhaustive") if x in settings}
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            result = segment(pixels, markers=markers, preset=preset, device=self.device, **options)
        assert not isinstance(result, TiledSegmentation)
        scene = result.fit.data[0]
        entry = self._entry(result.count, result.fit, pixels.spectral)
        grid = scene.graph.spread(result.assignments)
        return Outcome(scene, grid, entry, self.extras.files(result))

    def needs_tiles(self, scene: Windows) -> bool:
        preset = self._preset(scene.spectral)
        if not needs_tiles(scene.shape, preset):
            return False
        asked = {"--levels": self.extras.details, "--exhaustive": self.settings.get("exhaustive")}
        for option in filter(asked.get, asked):
            cause = needs_one_fit(option, preset.tiled_above, "--working-size")
            raise ImageError(f"{scene.name}: {cause}")
        return True

    def in_tiles(
        self,
        path: ImageFile,
        scene: Windows,
        resources: Resources,
        markers: np.ndarray | None = None,
    ) -> tuple[Entry, Files]:
        options = self.settings["pretrained"], self.device, self.settings["seed"]
        run = TileRun.of(path, scene, self._preset(scene.spectral), markers, resources, *options)
        result = TiledSegmentation(run, doubts=self.extras.uncertainty or self.extras.table)
        entry = self._entry(result.count, result, scene.spectral) | {"tiles": len(result.tiles)}
        return entry, {"overlay": overlay(*result.overview()), **self.extras.files(result)}

    def _preset(self, spectral: bool) -> Preset:
        return _preset_for(self.model, self.settings, spectral)

    def _entry(self, count: int, fit: SegmentationFit | TiledSegmentation, spectral: bool) -> Entry:
        settings = {name: value for name, value in self.settings.items() if value is not None} | {
            "preset": self.settings["preset"] or default_preset(spectral),
            "detail": self._preset(spectral).model.detail,
            "superpixels": _METHOD_NAMES[type(self._preset(spectral).superpixels)],
        }
        found = {"segments": count, "elbo": round(fit.elbo, 1), "converged": fit.converged}
        return found | self.source | settings | {"notes": fit.notes}


def compare_files(
    inputs: Sequence[Path],
    models: Sequence[str],
    detail: float,
    superpixels: str,
    pretrained: bool | str,
    seed: int,
    seeds: int,
    held_out: str | None,
    as_json: bool,
    device: str,
) -> int:
    variants = {name: with_settings(BUILT_IN[name], detail=detail) for name in models}
    check_seed(seed)
    paths, method = find_images(inputs), SUPERPIXELS[superpixels]()
    data = preprocess(paths, superpixels=method, pretrained=pretrained, seed=seed)
    data = data.to(check_device(device))
    check_request(data, seeds, held_out)
    fits = {
        name: SegmentationFit.solve(variant.model, data, variant.options(seed))
        for name, variant in tqdm(variants.items(), unit="model")
    }
    table = compare(fits, seeds=seeds, held_out=held_out)
    print(json.dumps(table.records(), indent=2) if as_json else table)
    return 0
