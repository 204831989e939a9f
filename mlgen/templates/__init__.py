"""Mixtures of correlation templates (Chang, Borenstein, Zhang and Geman, 2017).

Letters in shapes: N patches, M templates, C channels, V warps (each a scale, a rotation and a
mirror), J ways for a warp to overlap a patch.
"""
