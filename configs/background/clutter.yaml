# All patches of randomly rotated photographs.
name: clutter
