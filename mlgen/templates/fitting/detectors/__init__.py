"""From a few boxes or crops to a detector. docs/detector.md explains each step."""
