# @package _global_
# The models of recipes_50m at half the width, on 104M tokens: 15 for each parameter outside the embedding.
defaults:
  - _tuned
  - _self_

hydra:
  sweeper:
    params:
      model: tnl_50m,windowed_50m,tuned_llama_50m
model:
  hidden_size: 256
  num_attention_heads: 2
  intermediate_size: 704
data:
  shuffle_rows: 50_880  # This shuffles the whole run.
train:
  steps: 1590
  batch_size: 32
validation:
  every: 159
run:
  dir: runs/longer_20m
