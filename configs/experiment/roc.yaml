# @package _global_
# Sections 4.1, 4.7 and 4.8: eyes against natural patches, for every kind of model.
study:
  name: roc
data:
  part: eyes
model:
  one_sided: false
