# @package _global_
# 17M tokens, in steps of 32,768: under a minute of training for a 50m model on a Hopper GPU.
defaults:
  - _sweep
  - override /model: tnl_50m
  - _self_

hydra:
  sweeper:
    params:
      model: tnl_50m  # This comes first, so that each model's jobs are consecutive and compile once.
      optimizer.lr: 0.0003,0.001,0.003,0.01
      run.seed: 0
data:
  tokenizer: openai-community/gpt2
  shuffle_rows: 8192
train:
  steps: 512
  seq_len: 2048
  batch_size: 16
schedule:
  warmup_steps: 50
validation:
  every: 64
  tokens: 524_288
checkpoint:
  every: 0
