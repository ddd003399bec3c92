"""From pixels to contours, superpixels, their graph and their histograms."""

from dpyseg.preprocessing.corpus import Corpus
from dpyseg.preprocessing.data import Data, Scene
from dpyseg.preprocessing.features import (
    HSV,
    Colour,
    Components,
    Content,
    Embedding,
    Feature,
    Mean,
    Pattern,
    Spectrum,
    Texture,
)
from dpyseg.preprocessing.graph import Graph
from dpyseg.preprocessing.images.enlarging import NO_SEGMENT
from dpyseg.preprocessing.images.picture import Picture
from dpyseg.preprocessing.images.raster import ImageError
from dpyseg.preprocessing.images.reading import read_image
from dpyseg.preprocessing.palette import Palette
from dpyseg.preprocessing.patches import Patches
from dpyseg.preprocessing.pipeline import preprocess
from dpyseg.preprocessing.pretrained import Pretrained
from dpyseg.preprocessing.sift import DenseSIFT
from dpyseg.preprocessing.superpixels.base import Superpixels
from dpyseg.preprocessing.superpixels.normalized_cuts import NormalizedCuts
from dpyseg.preprocessing.superpixels.step_watershed import StepWatershed
from dpyseg.preprocessing.superpixels.texture_watershed import TextureWatershed
from dpyseg.preprocessing.superpixels.watershed import Watershed
from dpyseg.preprocessing.texture_factors import TextureFactors
from dpyseg.preprocessing.vocabulary import Vocabulary

__all__ = [
    "HSV",
    "NO_SEGMENT",
    "Colour",
    "Components",
    "Corpus",
    "Data",
    "DenseSIFT",
    "Content",
    "Embedding",
    "Feature",
    "Graph",
    "ImageError",
    "Mean",
    "NormalizedCuts",
    "Palette",
    "Patches",
    "Pattern",
    "Picture",
    "Pretrained",
    "Scene",
    "Spectrum",
    "StepWatershed",
    "Superpixels",
    "Texture",
    "TextureFactors",
    "TextureWatershed",
    "Vocabulary",
    "Watershed",
    "preprocess",
    "read_image",
]
