# @package _global_
# As _minutes, on installed Python packages, in FP8.
defaults:
  - _minutes
  - override /data: packages
  - _self_

data:
  shuffle_rows: 32768  # 67M tokens, so that a step has many packages
train:
  precision: fp8
schedule:
  warmup_fraction: 0.1
