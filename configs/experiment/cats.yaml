# @package _global_
# mlgen compose. Section 3.2 of Macak and Drbohlav: cat heads.
defaults:
  - override /primitives: gabor

study:
  name: cats
data:
  size: [80, 80]
primitives:
  # An eye is about 8 px wide.
  spacing: 2.0
learn:
  # Most edges are fur, so an eye or an ear is in few areas and gains little.
  areas: 1500
  charge: 0.1
  # With alternatives, parts blur into each other.
  branches: 1
