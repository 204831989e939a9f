# @package _global_
# Section 4.5: templates of random patches of the photographs in data.root.
defaults:
  - override /poses: shifts

study:
  name: natural_patches
data:
  count: 12753
  size: [15, 15]
model:
  n_templates: 16
  size: [10, 10]
  variance: true
  one_sided: false
