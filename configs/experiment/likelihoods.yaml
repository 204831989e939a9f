# @package _global_
# Section 4.2: the data likelihood beside the feature likelihood.
defaults:
  - override /background: iid

study:
  name: likelihoods
data:
  part: eyes
model:
  one_sided: false
