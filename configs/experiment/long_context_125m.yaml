# @package _global_
# The recipe of long_context_50m for a larger model and 2B tokens. Add data.sources.text.path=... For the first 70% of
# the steps a batch is 128 sequences of 2K, and then it is 64 of those and 4 of 32K.
defaults:
  - _scaled
  - override /model: sparse_125m
  - _self_

data:
  sources:
    text:
      weight: 1.0
    facts:
      path: "retrieval:"
      weight: 0.03
train:
  tokens: 2B
  seq_len: 32768
  batch_size: 8
  length_mix: [[0, 2048, 1], [0.7, 2048, 0.5]]
