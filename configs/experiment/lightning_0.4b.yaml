# @package _global_
# Lightning Attention-1 against -2 at 0.4B over 100,000 steps, for a cluster. Add data.path=... with 20B tokens.
defaults:
  - _pretrain
  - _sweep
  - override /model: tnl_0.4b
  - _self_

hydra:
  sweeper:
    params:
      model.linear_kernel: lightning1,lightning2
      run.seed: 0
train:
  steps: 100000
  batch_size: 96
run:
  dir: runs/lightning_0.4b
