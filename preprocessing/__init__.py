"""From pixels to contours, superpixels, their graph and their histograms."""

from dpyseg.preprocessing.corpus import Corpus
from dpyseg.preprocessing.data import Data, Scene
from dpyseg.preprocessing.enlarging import NO_SEGMENT
from dpyseg.preprocessing.features import HSV, Colour, Embedding, Feature, Pattern, Texture
from dpyseg.preprocessing.graph import Graph
from dpyseg.preprocessing.normalized_cuts import NormalizedCuts
from dpyseg.preprocessing.picture import Picture
from dpyseg.preprocessing.pipeline import preprocess
from dpyseg.preprocessing.pretrained import Pretrained
from dpyseg.preprocessing.reading import ImageError, read_image
from dpyseg.preprocessing.sift import DenseSIFT
from dpyseg.preprocessing.superpixels import Superpixels, Watershed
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
    "NormalizedCuts",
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
