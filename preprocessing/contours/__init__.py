"""The networks that find contours and embed pixels, with their weights."""
