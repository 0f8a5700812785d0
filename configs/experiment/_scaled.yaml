# @package _global_
# The tuned recipe in FP8, carried from the 50m shape to any other by muP and CompleteP.
defaults:
  - _recipe
  - _self_

model:
  base_width: 512
  base_layers: 8
train:
  precision: fp8
optimizer:
  lr: 0.006
schedule:
  warmup_fraction: 0.02
validation:
  every: 500
  tokens: 2_097_152
checkpoint:
  every: 500
