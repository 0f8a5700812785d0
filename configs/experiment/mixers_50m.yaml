# @package _global_
# Every token mixer on code at 2K, under one recipe.
defaults:
  - _tuned
  - _self_

hydra:
  sweeper:
    params:
      model: >-
        tnl_50m,selective_50m,qkvu_50m,windowed_50m,hybrid_50m,llama_50m,tuned_llama_50m,delta_50m,delta_hybrid_50m,
        mamba2_50m,gla_50m,mamba_50m,griffin_50m,s5_50m,rwkv_50m,hgrn_50m,tnn_50m,sparse_50m,kda_50m,kda_hybrid_50m,
        ling_50m
run:
  dir: runs/mixers_50m
