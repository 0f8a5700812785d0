# @package _global_
# 21B tokens, about 20 for each parameter. Add data.path=... or data=fineweb_edu.
defaults:
  - _pretrain
  - override /model: tnl_1b
  - _self_

train:
  steps: 20000
  batch_size: 512
