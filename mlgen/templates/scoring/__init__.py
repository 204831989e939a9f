"""From feature maps to correlations, from those to log ratios, and the reducers over poses."""
