# @package _global_
# The windowed model between the paper's and a LLaMA that has all of its other gains, on code at 2K.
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
