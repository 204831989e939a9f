# @package _global_
# Section 4.1: templates of eyes, and samples of the backgrounds.
study:
  name: eyes
data:
  part: eyes
model:
  one_sided: false
