# @package _global_
# Lightning Attention-1 against -2, from the same weights and on the same batches. Add data.path=...
defaults:
  - _minutes
  - _self_

hydra:
  sweeper:
    params:
      optimizer.lr: 0.003
      model.linear_kernel: lightning1,lightning2
run:
  dir: runs/lightning_50m
