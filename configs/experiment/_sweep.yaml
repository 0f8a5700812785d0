# @package _global_
# What the comparisons share. Each is a sweep, with a folder for every job under run.dir.
hydra:
  mode: MULTIRUN
model:
  softmax_kernel: cudnn  # faster than FlashAttention-2 on Hopper
data:
  reset_documents: false  # TNN and cuDNN need it, so all get it
