"""An image as `select` sees it: far finer superpixels than a fit's, and what lies in each."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image
from scipy import sparse
from torch import Tensor
from torch.nn import functional as F

from dpyseg.preprocessing.clustering import kmeans, nearest
from dpyseg.preprocessing.components import steps_of
from dpyseg.preprocessing.contours.maps import GUIDE_PATCHES, Maps, predict
from dpyseg.preprocessing.contours.transformer import DEFAULT_MODEL
from dpyseg.preprocessing.data import Scene
from dpyseg.preprocessing.graph import Graph
from dpyseg.preprocessing.images.picture import WORKING_PIXELS, Picture
from dpyseg.preprocessing.superpixels.blending import blending
from dpyseg.preprocessing.superpixels.merging import merge_by_contour
from dpyseg.preprocessing.superpixels.watershed import EVEN_CONTRAST, basins_of, flood
from dpyseg.preprocessing.vocabulary import count_words

SUPERPIXELS = 3000
WORDS = {"colour": 48, "embedding": 32, "patches": 32}
#: The strengths of border up to which superpixels are merged, level by level.
LEVELS = (0.1, 0.14, 0.19, 0.25, 0.33, 0.43, 0.58, 0.77)
EMBEDDING_WEIGHT = 0.25  # in the strength of a border, beside its contour
LAB_SPREAD = 30.0  # of a usual photograph's colours, to which the components of bands are scaled
ZOOMS = 1.2, 2.0  # the least enlargement that is worth another pass of the network, and the most


@dataclass(frozen=True, eq=False)
class Canvas:
    """All that does not depend on the clicks."""

    #: Its values are each superpixel's "colour", "embedding" and, if guided, DINOv2's "patches".
    #: Its counts are the words of those, as "colour_words" and so on.
    scene: Scene
    levels: Tensor  #: (L, N): the groups of superpixels after ever stronger borders are removed
    blend: sparse.csr_array  #: (h w, N): from values of superpixels to those of pixels

    @classmethod
    def of(cls, picture: Picture, guided: bool = False) -> Canvas:
        """`guided` says whether DINOv2-small has seen the picture."""
        tokens = picture.patch_features(DEFAULT_MODEL, GUIDE_PATCHES) if guided else None
        contours, embedding = _maps(picture, tokens)
        if picture.spectral:  # the network sees only three mixtures of the bands
            steps = steps_of(picture)
            graph = Graph.from_superpixels(basins_of(steps, steps.relief, SUPERPIXELS), contours)
            own = steps.contours(graph, EVEN_CONTRAST)
            graph = replace(graph, contours=np.maximum(graph.contours, own))
            lab = steps.planes * (LAB_SPREAD / max(steps.planes.var((0, 1)).sum(), 1) ** 0.5)
        else:
            graph, lab = Graph.from_superpixels(flood(contours, SUPERPIXELS), contours), picture.lab
        graph, rng = picture.masked(graph), np.random.default_rng(0)
        values = {"colour": graph.means(lab) / 50, "embedding": graph.means(embedding)}
        if tokens is not None:
            values["patches"] = _at_centres(tokens, graph)
        values = {name: x.astype(np.float32) for name, x in values.items()}
        counts = {}
        for name, x in values.items():
            if name == "colour":  # a superpixel's mean would lose the colours of its texture
                points = rng.choice(lab.reshape(-1, lab.shape[2]), 2000)
                table = count_words(lab, kmeans(points, WORDS[name], rng, 5), graph)
            else:
                words = nearest(x, kmeans(x[::3], WORDS[name], rng, 5))
                table = np.eye(WORDS[name])[words] * graph.areas[:, None]
            counts[f"{name}_words"] = torch.from_numpy(table)
        tensors = {name: torch.from_numpy(x) for name, x in values.items()}
        scene = Scene(graph, counts, picture.size, picture.rgb, picture.mask, tensors)
        levels = merge_by_contour(graph, LEVELS, EMBEDDING_WEIGHT * values["embedding"])
        return cls(scene, torch.from_numpy(np.stack(levels)), blending(graph, lab))


def _maps(picture: Picture, tokens: Tensor | None) -> Maps:
    """The network finds finer contours in a small image once that is enlarged."""
    image = Image.fromarray(picture.rgb)
    zoom = min((WORKING_PIXELS / (image.width * image.height)) ** 0.5, ZOOMS[1])
    if zoom < ZOOMS[0]:
        return picture.maps(tokens is not None)
    size = round(zoom * image.width), round(zoom * image.height)
    enlarged = np.asarray(image.resize(size, Image.Resampling.BICUBIC))
    contours, embedding = predict(enlarged, tokens)
    shrunk = Image.fromarray(contours).resize(image.size, Image.Resampling.BILINEAR)
    return Maps(np.asarray(shrunk).clip(0, 1), embedding)


def _at_centres(tokens: Tensor, graph: Graph) -> np.ndarray:
    """(N, D) of unit length, from (D, rows, columns) patch features."""
    shares = graph.centres * np.sqrt(graph.index.size) / graph.index.shape
    grid = torch.from_numpy(2 * shares[:, ::-1] - 1).float()[None, None]
    sampled = F.grid_sample(F.normalize(tokens, dim=0)[None], grid, "bilinear", "border", False)
    return F.normalize(sampled[0, :, 0].T).contiguous().numpy()
