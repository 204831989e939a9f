# What every command shares.
defaults:
  - front_end: null
  - override /hydra/job_logging: disabled
  - _self_

hydra:
  run:
    # Microseconds keep runs that start together apart.
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S.%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S.%f}
  # mlgen writes .hydra/ itself, once it knows that no earlier result is in the way.
  output_subdir: null
  help:
    footer: |
      Results go to hydra.run.dir=OUT; left out, to a new folder under outputs/.
      -m sweeps over comma-separated values. --hydra-help lists Hydra's own flags.
    template: |
      ${hydra.help.header}
      Settings (key=value):

      $CONFIG
      ${hydra.help.footer}
