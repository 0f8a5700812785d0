# @package _global_
# The settings of _minutes, in FP8 and on the source code of the installed Python packages.
defaults:
  - _minutes
  - override /data: packages
  - _self_

data:
  shuffle_rows: 32768  # This is 67M tokens, so that each batch mixes many packages.
train:
  precision: fp8
schedule:
  warmup_fraction: 0.1
