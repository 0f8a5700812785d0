# @package _global_
# Muon with the hyperparameters that were tuned on windowed_50m.
defaults:
  - override /optimizer: muon
  - _self_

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
