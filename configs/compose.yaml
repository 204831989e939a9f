# Types and default values are in mlgen/cli/schema.py.
defaults:
  - compose_schema
  - command
  - _self_
  - primitives: gradient
  - experiment: null

hydra:
  help:
    header: |
      mlgen compose: learn a hierarchy of shared parts from edges, into library.pt.

        mlgen compose experiment=letters               the alphabet; needs no data
        mlgen compose data.path=shapes                 your own images
        mlgen compose data.path=points.npz primitives=points
        mlgen compose data.path=photos primitives=features front_end=pretrained
        mlgen compose experiment=cats data.root=DIR    see docs/composition-studies.md
        mlgen compose resume=RUN_DIR                   continue a run

      data.path is a folder of images, or a TIFF, .npy, .npz or .pt stack. The radii and the
      number of layers follow from the data, and so does primitives.spacing if it is left out.

      Groups (group=option):

      experiment: animals, cats, digits, letters
      primitives: features, gabor, gradient, points, templates
