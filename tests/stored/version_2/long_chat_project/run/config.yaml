model:
  hidden_size: 8
  num_hidden_layers: 1
  num_attention_heads: 2
  intermediate_size: 16
  vocab_size: 384
  mixers:
  - linear
  norm: simple
  norm_eps: 1.0e-06
  glu_activation: none
  scale_embedding: true
  tie_word_embeddings: true
  initializer_range: 0.02
  decay: fixed
  decay_schedule: alibi
  gate_rank: null
  lrpe_layers:
  - 0
  learn_lrpe: false
  linear_kernel: lightning2
  rope_base: 10000.0
  softmax_kernel: flash
  backend: auto
  short_conv: 0
  window: null
  queries_per_key: 1
  qk_norm: false
  softmax_gate: false
  rotary_fraction: 1.0
  embedding_std: null
  output_std: null
  state_heads: null
  state_key_heads: null
  state_key_size: null
  state_value_size: null
  softmax_head_size: null
data:
  path: corpus
  sources: {}
  validation_path: null
  tokenizer: null
  text_column: null
  subset: null
  split: train
  max_tokens: null
  validation_fraction: 0.0
  reset_documents: true
  shuffle_rows: 0
  recall_pairs: null
  recall_vocabulary: 8192
  end_token: null
  chat_template: null
train:
  steps: 6
  seq_len: 32
  batch_size: 2
  micro_batch_size: 2
  segment_len: null
  length_warmup: []
  precision: fp32
  recompute: none
  compile: false
  memory_limit_gib: null
  max_skipped_steps: 5
  profile: false
  max_diverged_steps: 100
  cuda_graph: false
  tokens: null
  batch_tokens: null
  z_loss: 0.0
  profile_step: null
  diagnostics_every: 200
optimizer:
  kind: adamw
  lr: 0.05
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  momentum: 0.95
  weight_decay: 0.1
  clip: 1.0
  split_matrices: null
  embedding_lr_ratio: 1.0
  vector_lr_ratio: 1.0
schedule:
  kind: cosine
  warmup_steps: 1
  final_ratio: 0.1
  decay_fraction: 0.2
  warmup_fraction: null
  decay_steps: null
validation:
  every: 100
  tokens: 131072
  sets: {}
  tasks: []
  tasks_every: 1000
  tasks_limit: null
checkpoint:
  enabled: true
  every: 100
  keep_last: 2
  keep_every: 0
  background: true
  keep_steps: []
  weights_every: 0
parallel:
  zero_stage: 1
  sequence: 1
  overlap_communication: false
  timeout_minutes: 30.0
  gradient_precision: bf16
  shard_ranks: null
run:
  name: tnl_tiny
  dir: /tmp/long_chat/project/run
  seed: 0
  init_from: null
  dry: false
  max_hours: null
  stop_at_step: 2
  branch_from: null
  branch_step: null
  skip_steps: []
wandb:
  mode: disabled
  project: tnl
  entity: null
