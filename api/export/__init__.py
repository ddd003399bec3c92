"""The labels of an output folder, in the formats of other tools."""
