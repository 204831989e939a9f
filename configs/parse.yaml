defaults:
  - parse_schema
  - command
  - _self_

hydra:
  help:
    header: |
      mlgen parse: write each image's objects.csv, parts.csv, parses.json and features.npy.

        mlgen parse checkpoint=RUN_DIR/library.pt data.path=images
        mlgen parse checkpoint=RUN_DIR data.path=images scan.min_scale=0.7 scan.rotations=[-15,0,15]
        mlgen parse resume=OUT                 continue a run that was stopped

      The first overlays images are also drawn, under overlays/. Left out, data.size is what the
      library was learned with. Fewer groupings are faster, and noisier.
