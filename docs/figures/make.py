"""Draw the manual's figures. The plate diagrams need Graphviz's `dot`."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pyro
import skimage.data
from PIL import Image

import dpyseg
from dpyseg import plots
from dpyseg.analysis.pictures import overlay
from dpyseg.models import DPY, HPY, MultiImageDPY
from dpyseg.preprocessing import Data, Graph, Scene

HERE = Path(__file__).parent

columns = []
for photo in (skimage.data.coffee(), skimage.data.astronaut(), skimage.data.rocket()):
    labels = dpyseg.segment(photo).labels
    pair = Image.fromarray(np.vstack([photo, overlay(photo, labels)]))
    columns.append(pair.resize((440 * pair.width // pair.height, 440), Image.Resampling.LANCZOS))
Image.fromarray(np.hstack(columns)).save(HERE / "result.jpg", quality=88)

names = ("astronaut", "brick", "camera", "chelsea", "coffee", "coins", "rocket")
extractor = dpyseg.learn_features([getattr(skimage.data, name)() for name in names])
figure, axes = plt.subplots(1, 2, figsize=(11, 2.5), layout="constrained")
for layer, ax in enumerate(axes):
    plots.topics(extractor, layer, 24, ax)
figure.savefig(HERE / "topics.png", dpi=90)

data = Data([Scene(Graph.grid(2, 2), {"colour": np.ones((4, 3))})])
for name, model in {"dpy": DPY(), "hpy": HPY(), "multi-image-dpy": MultiImageDPY()}.items():
    pyro.render_model(model, model_args=(data,), filename=str(HERE / f"{name}.svg"))
