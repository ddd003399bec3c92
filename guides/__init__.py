"""Variational families, as Pyro programs."""

from dpyseg.guides.base import Guide
from dpyseg.guides.joint import DPYGuide
from dpyseg.guides.mean_field import HPYGuide
from dpyseg.guides.thesis import ThesisGuide
from dpyseg.guides.topics import RLDAGuide

__all__ = ["DPYGuide", "Guide", "HPYGuide", "RLDAGuide", "ThesisGuide"]
