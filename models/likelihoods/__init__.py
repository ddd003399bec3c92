"""Likelihoods: what the superpixels of one region or category look like."""
