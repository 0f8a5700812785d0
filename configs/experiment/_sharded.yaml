# @package _global_
# Hybrid sharding, for a model that does not fit on one GPU: each node shards one replica over its eight GPUs.
parallel:
  zero_stage: 3
  shard_ranks: 8
