# @package _global_
# Three sizes, each trained to three lengths, for `tnl fit`. Add data.path=... or data=fineweb_edu.
defaults:
  - _scaled
  - _self_

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: windowed_20m,windowed_50m,windowed_125m
      train.tokens: 100M,400M,1600M
data:
  tokenizer: openai-community/gpt2
train:
  seq_len: 2048
  batch_size: 64
run:
  dir: runs/ladder
