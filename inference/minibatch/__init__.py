"""Stochastic inference over a collection that is too large to fit at once."""
