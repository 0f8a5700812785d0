# @package _global_
# Every token mixer on associative recall: 64 pairs in 256 tokens. It needs no text.
defaults:
  - _sweep
  - override /data: recall
  - override /optimizer: muon
  - _self_

hydra:
  sweeper:
    params:
      model: >-
        windowed_tiny,tuned_llama_tiny,llama_tiny,hybrid_tiny,tnl_tiny,selective_tiny,qkvu_tiny,hgrn_tiny,tnn_tiny,
        delta_tiny,delta_hybrid_tiny,mamba2_tiny,gla_tiny,mamba_tiny,griffin_tiny,s5_tiny,rwkv_tiny,sparse_tiny,
        kda_tiny,kda_hybrid_tiny,ling_tiny
      optimizer.lr: 0.01
model:
  hidden_size: 64
  num_attention_heads: 2
  intermediate_size: 128
train:
  steps: 500
  seq_len: 256
  batch_size: 16
  length_warmup: [[150, 16], [210, 32], [270, 64], [340, 128]]  # It starts at 4 pairs, which are learnt far sooner.
  max_diverged_steps: 0  # A mixer that fails at more pairs has not diverged.
validation:
  every: 125
  tokens: 65_536
checkpoint:
  every: 0
run:
  dir: runs/recall
