# @package _global_
# mlgen compose. Pooled features beside HOG with few labels; data.path is an .npz with labels.
study:
  name: digits
