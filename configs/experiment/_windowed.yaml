# @package _global_
# The windowed experiments use Muon and FP8. FP8 needs an Ada, Hopper or later GPU.
defaults:
  - override /optimizer: muon
  - _self_

train:
  precision: fp8
