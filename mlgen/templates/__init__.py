"""Mixtures of correlation templates (Chang, Borenstein, Zhang and Geman, 2017).

Letters in shapes: N patches, M templates, C channels, Z scales, A rotations, V = Z * A warps.
"""
