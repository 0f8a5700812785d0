# Kimi Delta Attention in every layer, with the bounded decay and the block of Ling 3.0.
mixers: [kda]
lrpe_layers: []
norm: rms
glu_activation: silu
scale_embedding: false
at_size:  # A narrower GLU offsets the larger mixer, for about as many parameters as tnl has.
  tiny: {intermediate_size: 320}
  20m: {intermediate_size: 640}
  50m: {intermediate_size: 1152}
  125m: {intermediate_size: 1600}
  200m: {intermediate_size: 2176}
  0.4b: {intermediate_size: 2176}
  1b: {intermediate_size: 4352}
  3b: {intermediate_size: 6016}
  7b: {intermediate_size: 8320}
  15b: {intermediate_size: 11904}
