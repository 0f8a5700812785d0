# @package _global_
# TNL against LLaMA at 32K, on as many tokens as rivals_50m. Add data.path=...
defaults:
  - _minutes
  - _self_

hydra:
  sweeper:
    params:
      model: tnl_50m,llama_50m
data:
  shuffle_rows: 512
train:
  seq_len: 32768
  batch_size: 1
run:
  dir: runs/long_50m
