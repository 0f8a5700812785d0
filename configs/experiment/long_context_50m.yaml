# @package _global_
# From short pretraining to a context of 32K, on 67M tokens of code with synthetic facts. For the first 70% of the steps
# a batch is 32 sequences of 2K, and then it is 16 of those and one of 32K.
defaults:
  - _tuned
  - _self_

hydra:
  sweeper:
    params:
      model: sparse_50m
model:
  softmax_kernel: flash  # cuDNN cannot keep the sequences of a row apart.
data:
  path: null
  sources:
    code:
      path: "packages:"
    facts:
      path: "retrieval:"
      weight: 0.03  # This is 2.9% of the tokens.
  reset_documents: true
  shuffle_rows: 0
train:
  steps: 1024
  seq_len: 32768
  batch_size: 2
  length_mix: [[0, 2048, 1], [0.7, 2048, 0.5]]
validation:
  every: 256
run:
  dir: runs/long_context_50m
