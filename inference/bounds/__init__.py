"""The fast ELBO, with one bound for each guide, and its natural-gradient optimiser."""
