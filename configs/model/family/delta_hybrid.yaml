# Qwen3.5's architecture: Gated DeltaNet, and gated softmax attention in every fourth layer.
mixers: [delta, delta, delta, softmax]
lrpe_layers: []
norm: rms
glu_activation: silu
scale_embedding: false
queries_per_key: 2
qk_norm: true
softmax_gate: true
rotary_fraction: 0.25
at_size:  # A narrower GLU offsets the larger mixer, for about as many parameters as tnl has.
  tiny: {intermediate_size: 352}
  50m: {intermediate_size: 1344}
  125m: {intermediate_size: 1920}
  200m: {intermediate_size: 2688}
  0.4b: {intermediate_size: 2688}
  1b: {intermediate_size: 5248}
  3b: {intermediate_size: 7168}
  7b: {intermediate_size: 9984}
  15b: {intermediate_size: 14080}
