# @package _global_
# Every angle, and small shifts. Against a smooth background its templates are hardly told apart.
defaults:
  - override /background: iid

poses:
  circle: true
