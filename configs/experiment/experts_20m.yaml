# @package _global_
# The windowed model, dense and with 4 of 16 experts, on 152M tokens of code. That is 10 for each parameter outside the
# embedding, idle ones included.
defaults:
  - _tuned
  - _self_

hydra:
  sweeper:
    params:
      model: windowed_20m
      model.experts: 0,16
model:
  experts: 16
  active_experts: 4
data:
  shuffle_rows: 65536
train:
  steps: 1160
  batch_size: 64
validation:
  every: 116
run:
  dir: runs/experts_20m
