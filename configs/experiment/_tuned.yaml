# @package _global_
# The settings of _code, with Muon and the tuned hyperparameters.
defaults:
  - _code
  - override /optimizer: muon
  - _self_

hydra:
  sweeper:
    params:
      optimizer.lr: 0.006
model:
  output_std: 0.005
optimizer:
  momentum: 0.85
  embedding_lr_ratio: 3.0
  vector_lr_ratio: 5.0
schedule:
  kind: wsd
  decay_fraction: 0.6
  final_ratio: 0.02
