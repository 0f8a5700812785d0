# @package _global_
# The windowed model and the tuned LLaMA at 32K, on 17M tokens of code. A batch is four shuffled sequences.
defaults:
  - _tuned
  - _self_

hydra:
  sweeper:
    params:
      model: windowed_50m,tuned_llama_50m
data:
  shuffle_rows: 2048
train:
  steps: 128
  seq_len: 32768
  batch_size: 4
validation:
  every: 32
run:
  dir: runs/context_50m
