# Keys and defaults are in schema.py. A later entry overrides an earlier one, and the command line overrides all.
defaults:
  - schema
  - _self_
  - model: tnl_tiny
  - data: null
  - optimizer: null
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

run:
  name: ${hydra:runtime.choices.model}

# A run writes to run.dir alone. A sweep also leaves Hydra's runs/multirun.yaml.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: runs
    subdir: .
  help:
    template: |
      Trains a model. The same run.dir again resumes.

      usage: tnl train [key=value ...]        or: python train.py [key=value ...]

        model=NAME        tnl_tiny, tnl_50m, tnl_0.4b, tnl_1b, tnl_3b; or llama, selective, hybrid, hgrn or tnn
        experiment=NAME   a tnl_* model with a batch and a schedule that suit it, or a sweep such as rivals_50m
        optimizer=muon    Muon in the place of AdamW
        data.path=PATH    a file, folder, glob, hub name or prepared folder
        run.dry=true      describe the run, and do not train
        --multirun        one run for each value, as in optimizer.lr=1e-3,3e-3

      The keys and their values:

      $CONFIG
