# @package _global_
# Section 4.7: principal templates of eyes, and samples from their copula.
defaults:
  - override /model: pca

study:
  name: pca
data:
  part: eyes
model:
  one_sided: false
