# @package _global_
# Sorts a pile of images into clusters.csv. It chooses its own size, rank and front end.
defaults:
  - override /background: iid

model:
  name: clusters
  n_clusters: auto
  rank: null
data:
  colour: true
