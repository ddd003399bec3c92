"""A study: variants, each fitted to many images with several seeds."""
