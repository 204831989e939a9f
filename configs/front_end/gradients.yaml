# Whitened oriented gradients, in cells of 3 pixels.
name: gradients
