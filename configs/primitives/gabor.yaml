name: gabor
