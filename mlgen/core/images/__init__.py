"""Pixels: the forms that users hold them in, sets of patches, and resizing and drawing them."""
