# @package _global_
# Section 4.3: templates of noses with unknown poses.
defaults:
  - override /poses: nose
  # Under a smooth background the posterior is too flat to pick out a pose.
  - override /background: iid

study:
  name: noses
poses:
  paper_scales: true
  refine: false
data:
  count: 499
model:
  n_templates: 16
  size: [15, 18]
  one_sided: false
