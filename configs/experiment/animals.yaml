# @package _global_
# mlgen compose. Features beside HOG, learned from all the classes in data.root.
study:
  name: animals
data:
  size: [80, 80]
