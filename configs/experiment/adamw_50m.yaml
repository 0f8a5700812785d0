# @package _global_
# The paper's model and recipe on code at a length of 2K, as the baseline for the other experiments.
defaults:
  - _code
  - _self_

hydra:
  sweeper:
    params:
      optimizer.lr: 0.002
      run.seed: 0,1
run:
  dir: runs/adamw_50m
