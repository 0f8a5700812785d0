# @package _global_
# 8B tokens, about 20 for each parameter. Add data.path=... or data=fineweb_edu.
defaults:
  - _pretrain
  - override /model: tnl_0.4b
  - _self_

train:
  steps: 16000
  batch_size: 256
