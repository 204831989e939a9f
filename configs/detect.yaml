defaults:
  - detect_schema
  - command
  - _self_

hydra:
  help:
    header: |
      mlgen detect: find a model's thing in whole images, into detections.csv and overlays/.

        mlgen train model=detector data.path=crops hydra.run.dir=run
        mlgen detect checkpoint=run/model.pt data.path=photos
        mlgen detect resume=OUT                continue a run that was stopped

      false_alarms is how many boxes to expect in a megapixel of photographs that lack the thing.
      background.path counts them anew, on such photographs of your own. Scales are relative to
      the training crops, and rotations are degrees, counter-clockwise as displayed. Left out, they
      are 0.5 to 2 and [-15,0,15], with whatever further poses the model was trained with.
