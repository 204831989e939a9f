"""The file format, which docs/checkpoints.md describes, and its migrations."""
