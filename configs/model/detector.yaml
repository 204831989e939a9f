# @package _global_
# The mixture over whitened oriented gradients, for mlgen detect.
defaults:
  - override /background: clutter

model:
  name: detector
  n_templates: 4
