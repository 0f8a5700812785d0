# @package _global_
# The settings that the pretraining experiments share.
data:
  tokenizer: openai-community/gpt2
train:
  seq_len: 2048
schedule:
  warmup_steps: 500
validation:
  every: 500
  tokens: 2_097_152
checkpoint:
  every: 500
