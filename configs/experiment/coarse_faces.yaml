# @package _global_
# Section 4.4: 10x10 templates that score faces at any higher resolution.
study:
  name: coarse_faces
data:
  part: faces
model:
  resolution: [10, 10]
  one_sided: false
