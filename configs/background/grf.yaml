# A Gaussian random field: noise blurred by background.bandwidth pixels.
name: grf
