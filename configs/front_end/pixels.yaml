# The pixels as they are.
name: pixels
