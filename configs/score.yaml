defaults:
  - score_schema
  - command
  - _self_

hydra:
  help:
    header: |
      mlgen score: write each patch's log likelihood ratio and most probable pose to scores.csv.

        mlgen score checkpoint=RUN_DIR/model.pt data.path=crops
        mlgen score resume=OUT                 continue a run that was stopped

      data.path is a folder of images, or a TIFF, MRC, .npy, .npz or .pt stack. Left out, data.size
      is what the model was trained with.
