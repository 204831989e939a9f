# The smoothest background.fraction of the patches of randomly rotated photographs.
name: natural
