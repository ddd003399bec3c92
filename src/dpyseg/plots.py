"""Plots. Each returns its matplotlib figure, and draws on `ax` or `axes` if you pass them."""

from dpyseg.api.plots import *  # noqa: F403
from dpyseg.api.plots import __all__ as __all__
