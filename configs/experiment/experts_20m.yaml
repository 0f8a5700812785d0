# @package _global_
# The windowed model, dense and with 4 of 16 experts, on 1B tokens: about 18 for each parameter outside the embedding,
# idle ones included. Add data.path=... or data=fineweb_edu.
defaults:
  - windowed_50m
  - _self_

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.experts: 0,16
model:
  experts: 16
  active_experts: 4
run:
  dir: runs/experts_50m
