"""From pixels to the feature maps that templates are correlated with."""
