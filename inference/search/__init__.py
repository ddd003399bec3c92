"""Finding a good mode: the starts, the race between them, and the moves."""
