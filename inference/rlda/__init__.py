"""Inference for recursive LDA: its ELBO, SVI on minibatches, and Gibbs sampling."""
