"""Finding inputs, and writing and reading what dpyseg stores."""
