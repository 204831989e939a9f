defaults:
  - detect_schema
  - command
  - _self_

hydra:
  help:
    header: |
      mlgen detect: find a model's things in whole images, into detections.csv, counts.csv and
      overlays/.

        mlgen train model=detector data.path=images data.boxes=boxes.csv hydra.run.dir=run
        mlgen detect checkpoint=run/model.pt data.path=photos
        mlgen detect checkpoint=run/model.pt data.path=photos top_k=5 format=coco
        mlgen detect resume=OUT                continue a run that was stopped

      Training chose a threshold. threshold (a log ratio), top_k (boxes an image) and false_alarms
      (boxes in a megapixel that lacks the thing) override it. background.path counts false alarms
      anew, on photographs of your own. format is coco, voc, yolo or labelme. Scales are relative
      to the training examples, and rotations are degrees, counter-clockwise as displayed. Left
      out, they are those that training chose.
