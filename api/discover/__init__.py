"""Discovering the categories that a collection of images shares."""
