# @package _global_
# Compares the windowed model with the paper's, and with a LLaMA that has the same tuning, on code at 2K.
defaults:
  - _tuned
  - _self_

hydra:
  sweeper:
    params:
      model: tnl_50m,windowed_50m,tuned_llama_50m
      run.seed: 0,1
run:
  dir: runs/recipes_50m
