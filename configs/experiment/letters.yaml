# @package _global_
# mlgen compose. Section 3.1 of Macak and Drbohlav: the alphabet.
study:
  name: letters
