# Types and default values are in mlgen/cli/schema.py.
defaults:
  - train_schema
  - command
  - _self_
  - background: natural
  - poses: none
  - model: correlation
  - experiment: null

hydra:
  help:
    header: |
      mlgen train: learn templates or clusters from patches, or a detector from boxes.

        mlgen train                                  bundled faces, with a held-out test
        mlgen train data.path=crops data.size=[30,40] model.n_templates=8
        mlgen train data.path=crops poses=shifts background.path=photos
        mlgen train data.path=crops data.colour=true data.validation=0.2
        mlgen train data.path=crops front_end._target_=my_module.MyFrontEnd
        mlgen train model=detector data.path=images data.boxes=boxes.csv data.labels=[cat,dog]
        mlgen train model=detector data.path=crops front_end=pretrained
        mlgen train model=clusters model.n_clusters=10 data.path=pile
        mlgen train data.path=particles.mrcs poses=circle model.n_templates=8
        mlgen train experiment=eyes data.root=DIR    a study of Chang et al.; see docs/studies.md
        mlgen train -m background=iid,grf,natural    a sweep
        torchrun --standalone --nproc-per-node=4 -m mlgen train data.path=many.npy
        mlgen train resume=RUN_DIR                   continue a run

      data.path is a folder of images, or a TIFF, MRC, .npy, .npz or .pt stack. data.size resizes
      them to [height,width]; model.size is the templates' size, and follows from them if left out.
      fit.max_iter counts per stage, and fit.tol=0 runs them all. model.n_templates=auto picks a
      number by held-out likelihood. fit.schedule is distinct, graph, exact or paper.
      fit.batch_size=2048 learns from random batches. memory.cpu and memory.cuda are megabytes
      for chunks of patches.

      Groups (group=option):

      background: clutter, grf, iid, natural
      experiment: coarse_faces, eyes, likelihoods, mouths, natural_patches, noses, pca, roc
      front_end: gradients, pixels, pretrained
      model: clusters, correlation, detector, pca
      poses: circle, none, nose, shifts
