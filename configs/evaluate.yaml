defaults:
  - evaluate_schema
  - command
  - _self_

hydra:
  help:
    header: |
      mlgen evaluate: compare what a model finds with true boxes, into metrics.json, curve.png and
      mistakes.png.

        mlgen evaluate checkpoint=run/model.pt data.path=images data.boxes=boxes.csv

      data.boxes is as for mlgen train, and the other settings are as for mlgen detect.
