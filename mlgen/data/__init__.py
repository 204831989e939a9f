"""Reading images and stacks, and the named data sets."""
