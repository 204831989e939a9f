# The detections of the mixture in primitives.checkpoint.
name: templates
