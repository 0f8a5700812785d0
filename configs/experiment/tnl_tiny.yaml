# @package _global_
# Ten times the default run, for a laptop.
defaults:
  - override /model: tnl_tiny

train:
  steps: 2000
schedule:
  warmup_steps: 100
