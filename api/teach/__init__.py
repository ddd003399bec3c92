"""Teaching named classes to a collection, from marks on a few of its images."""
