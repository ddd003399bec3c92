"""Cutting a picture into superpixels, and merging superpixels into regions."""
