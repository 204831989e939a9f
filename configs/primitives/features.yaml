# Part types that a template mixture learns over front_end.
name: features
