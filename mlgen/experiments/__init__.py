"""Training runs, and the studies that are built on them."""
