"""Files that go with the images of a run, such as their masks."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dpyseg.analysis.evaluation import files_by_name
from dpyseg.api.files.finding import IMAGE_SUFFIXES, apart_from, check_all_paired, paired_by_name
from dpyseg.api.files.fingerprints import fingerprint
from dpyseg.api.files.hashes import digest_of, unchanged
from dpyseg.api.files.sources import ImageFile, located
from dpyseg.preprocessing.images.decoding import is_tiff, open_image, orientation_of
from dpyseg.preprocessing.images.raster import ImageError
from dpyseg.preprocessing.images.windows import open_scene


class Companion(NamedTuple):
    """One image's file. Its digest is part of what that image's result depends on."""

    path: Path
    digest: str


@dataclass(frozen=True)
class Companions:
    """What an option such as ``--mask`` names: one file for all images, or a folder of them."""

    kind: str  #: the option's name, under which the work and the summary get an image's file
    source: Path
    #: Gives an array, or anything else whose `shape` begins with H and W, or raises `ImageError`.
    read: Callable[[Path], Any]
    #: If so, an image may have no file, and it is a file with no image that must be a mistake.
    optional: bool = False

    def files(self, found: Mapping[ImageFile, Path]) -> dict[str, Path]:
        """The files by name, given what `find_images` found."""
        if all(located(path).resolve().is_relative_to(self.source.resolve()) for path in found):
            raise ValueError(
                f"--{self.kind} {self.source} holds the images themselves: "
                "keep its files in a folder of their own"
            )
        return files_by_name(self.source, tuple(IMAGE_SUFFIXES), "images")

    def pair(
        self, images: Mapping[ImageFile, Path], files: Mapping[str, Path]
    ) -> dict[ImageFile, Companion]:
        """The file of each image that has one."""
        if not self.source.is_dir():
            return dict.fromkeys(images, Companion(self.source, digest_of(self.source)))
        pairs = paired_by_name(images, files, f"--{self.kind} file")
        if self.optional:
            check_all_paired(files.values(), pairs.values())
        elif lacking := [path for path in images if path not in pairs]:
            others = f", nor one for {len(lacking) - 1} other images" * (len(lacking) > 1)
            name = images[lacking[0]].stem
            raise ValueError(
                f"{self.source} has no {self.kind} named {name} for {lacking[0]}{others}"
            )
        return {image: Companion(file, digest_of(file)) for image, file in pairs.items()}

    def load(self, companion: Companion) -> Any:
        with unchanged(*companion):
            return self.read(companion.path)

    def check(self, image: ImageFile, companion: Companion) -> None:
        """Raise `ImageError` if the file cannot be read, or has not the size of its image."""
        size = self.load(companion).shape[:2]
        # Decoding is slow, and a header may mislead, so only the pixels can refuse a file.
        if isinstance(image, Path) and size == _size_in_header(image):
            return
        try:
            wanted = open_scene(image).shape
        except ImageError:  # that costs only this image, when its turn comes
            return
        if size != wanted:
            turned = " once it is turned upright" * (size == wanted[::-1])
            raise ImageError(
                f"{companion.path} is {size[1]}×{size[0]}, and its image {image} is "
                f"{wanted[1]}×{wanted[0]}{turned}: they must have the same size"
            )


def pair_companions(
    found: Mapping[ImageFile, Path], kinds: Sequence[Companions]
) -> tuple[dict[ImageFile, Path], dict[ImageFile, dict[Companions, Companion]]]:
    """What `find_images` found, without any companions among it, and those of each image."""
    files = {each: each.files(found) for each in kinds}
    images = apart_from(found, (path for own in files.values() for path in own.values()))
    pairs = {each: each.pair(images, own) for each, own in files.items()}
    return images, {
        image: {each: own[image] for each, own in pairs.items() if image in own} for image in images
    }


def key_with(key: str, companions: Mapping[Companions, Companion]) -> str:
    """The key of one image, given that of the settings. Moving a companion does not change it."""
    digests = {each.kind: file.digest for each, file in companions.items()}
    return fingerprint((key, digests)) if digests else key


def _size_in_header(path: Path) -> tuple[int, int] | None:
    with suppress(OSError, ValueError, SyntaxError):
        if not is_tiff(path):  # Pillow logs an error at one with many bands
            with open_image(path) as image:
                turned = orientation_of(image) in (5, 6, 7, 8)
                return (image.width, image.height) if turned else (image.height, image.width)
    return None
