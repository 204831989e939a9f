"""Hierarchies of shared parts, learned from typed points (Macak and Drbohlav 2014).

Positions are (x, y), with y pointing down and the top left pixel's centre at (0, 0).
"""
