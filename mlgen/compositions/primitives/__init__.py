"""The bottom of a hierarchy: typed points."""
