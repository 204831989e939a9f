defaults:
  - align_schema
  - command
  - _self_

hydra:
  help:
    header: |
      mlgen align: undo each patch's pose, into aligned.npy, averages.npy and scores.csv.

        mlgen train data.path=particles.mrcs poses=circle hydra.run.dir=run
        mlgen align checkpoint=run/model.pt data.path=particles.mrcs
        mlgen align resume=OUT                 continue a run that was stopped

      From MRC files it also writes aligned.mrcs, averages.mrcs and RELION's particles.star.
      There is no CTF correction.
