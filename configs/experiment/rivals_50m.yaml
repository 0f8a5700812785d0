# @package _global_
# Every token mixer at 2K, at a few learning rates. Add data.path=...
defaults:
  - _minutes
  - _self_

hydra:
  sweeper:
    params:
      model: tnl_50m,selective_50m,hybrid_50m,llama_50m,hgrn_50m,tnn_50m
run:
  dir: runs/rivals_50m
