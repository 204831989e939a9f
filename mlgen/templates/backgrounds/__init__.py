"""What patches look like when nothing of interest is in them."""
