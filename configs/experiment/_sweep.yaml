# @package _global_
# The settings that the comparisons share. Each is a sweep, with a folder for every job under run.dir.
hydra:
  mode: MULTIRUN
model:
  softmax_kernel: cudnn  # It is faster than FlashAttention-2 on Hopper.
data:
  reset_documents: false  # TNN and cuDNN require this, so all models use it.
