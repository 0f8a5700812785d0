# Griffin's layers: two RG-LRUs, and then softmax attention over a window, whose heads share one key and value.
mixers: [rglru, rglru, softmax]
lrpe_layers: []
window: 2048
queries_per_key: ${.num_attention_heads}
rotary_fraction: 0.5
at_size:  # A wider GLU offsets the smaller mixers, for about as many parameters as tnl has.
  tiny: {intermediate_size: 432, window: 256}  # The window is the default sequence length.
  20m: {intermediate_size: 832}
  50m: {intermediate_size: 1600}
  125m: {intermediate_size: 2368}
  200m: {intermediate_size: 3328}
  0.4b: {intermediate_size: 3328}
  1b: {intermediate_size: 6528}
  3b: {intermediate_size: 8832}
  7b: {intermediate_size: 12800}
  15b: {intermediate_size: 17536}
