# @package _global_
# Five learning rates at widths 256, 512 and 1,024, to check that the best one stays where it is.
defaults:
  - _tuned
  - _self_

hydra:
  sweeper:
    params:
      model: tnl_20m,tnl_50m,tnl_200m,windowed_20m,windowed_50m,windowed_200m
      optimizer.lr: 0.0015,0.003,0.006,0.012,0.024
model:
  num_hidden_layers: 8
  base_width: 512
run:
  dir: runs/transfer
