"""Image features from recursive LDA."""
