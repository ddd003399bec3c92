"""Variational families, as Pyro programs."""

from dpyseg.guides.dpy import DPYGuide
from dpyseg.guides.hpy import HPYGuide
from dpyseg.guides.rlda import RLDAGuide
from dpyseg.guides.segmentation import Guide
from dpyseg.guides.thesis import ThesisGuide

__all__ = ["DPYGuide", "Guide", "HPYGuide", "RLDAGuide", "ThesisGuide"]
