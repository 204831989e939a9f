defaults:
  - sample_schema
  - command
  - _self_

hydra:
  help:
    header: |
      mlgen sample: draw n patches from a model, or n sets of primitives from a library,
      into samples.npy and samples.png.

        mlgen sample checkpoint=RUN_DIR/model.pt n=18
