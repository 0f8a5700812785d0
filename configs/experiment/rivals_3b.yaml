# @package _global_
# Every token mixer at 3B on 30B tokens, for a cluster. Add data.path=... with that many.
defaults:
  - _pretrain
  - _sweep
  - override /model: tnl_3b
  - _self_

hydra:
  sweeper:
    params:
      model: tnl_3b,selective_3b,hybrid_3b,llama_3b,hgrn_3b,tnn_3b
      run.seed: 0
train:
  steps: 76300
  batch_size: 192
run:
  dir: runs/rivals_3b
