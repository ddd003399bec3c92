"""From pixels to contours, superpixels, their graph and their histograms."""

from dpyseg.preprocessing.corpus import Corpus
from dpyseg.preprocessing.data import Data, Scene
from dpyseg.preprocessing.features import HSV, Colour, Embedding, Feature, Mean, Pattern, Texture
from dpyseg.preprocessing.graph import Graph
from dpyseg.preprocessing.images.enlarging import NO_SEGMENT
from dpyseg.preprocessing.images.picture import Picture
from dpyseg.preprocessing.images.raster import ImageError
from dpyseg.preprocessing.images.reading import read_image
from dpyseg.preprocessing.palette import Palette
from dpyseg.preprocessing.pipeline import preprocess
from dpyseg.preprocessing.pretrained import Pretrained
from dpyseg.preprocessing.sift import DenseSIFT
from dpyseg.preprocessing.superpixels.base import Superpixels
from dpyseg.preprocessing.superpixels.normalized_cuts import NormalizedCuts
from dpyseg.preprocessing.superpixels.watershed import Watershed
from dpyseg.preprocessing.vocabulary import Vocabulary

__all__ = [
    "HSV",
    "NO_SEGMENT",
    "Colour",
    "Corpus",
    "Data",
    "DenseSIFT",
    "Embedding",
    "Feature",
    "Graph",
    "ImageError",
    "Mean",
    "NormalizedCuts",
    "Palette",
    "Pattern",
    "Picture",
    "Pretrained",
    "Scene",
    "Superpixels",
    "Texture",
    "Vocabulary",
    "Watershed",
    "preprocess",
    "read_image",
]
