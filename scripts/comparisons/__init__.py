"""The detector beside the plain model and HOG, on crops and on whole photographs."""
