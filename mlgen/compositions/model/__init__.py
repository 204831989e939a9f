"""Layers of compositions, and what follows from them without an image."""
