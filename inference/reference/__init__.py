"""MCMC and annealed importance sampling on a declared segmentation model."""
