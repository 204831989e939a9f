# @package _global_
# mlgen compose. Section 3.2 of Macak and Drbohlav: cat heads.
study:
  name: cats
data:
  size: [80, 80]
