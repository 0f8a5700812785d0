# @package _global_
# Every token mixer at 1B on 30B tokens, for a cluster. Add data.path=... with that many.
defaults:
  - _pretrain
  - _sweep
  - override /model: tnl_1b
  - _self_

hydra:
  sweeper:
    params:
      model: tnl_1b,selective_1b,hybrid_1b,llama_1b,hgrn_1b,tnn_1b
      run.seed: 0
train:
  steps: 76300
  batch_size: 192
run:
  dir: runs/rivals_1b
