# @package _global_
# Section 4.6: samples of mouths under each background.
study:
  name: mouths
data:
  part: mouths
model:
  one_sided: false
