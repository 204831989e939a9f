# @package _global_
# From boxes or crops, for mlgen detect. It chooses its own size, poses and threshold.
defaults:
  - override /background: clutter

model:
  name: detector
  n_templates: 4
data:
  colour: true
