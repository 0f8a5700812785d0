# @package _global_
# 63B tokens, about 20 for each parameter. Add data.path=... or data=fineweb_edu.
defaults:
  - _pretrain
  - override /model: tnl_3b
  - _self_

train:
  steps: 30000
  batch_size: 1024
