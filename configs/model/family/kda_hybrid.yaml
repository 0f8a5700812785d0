# Ling 3.0's architecture: KDA, and gated latent attention in every fourth layer.
mixers: [kda, kda, kda, mla]
lrpe_layers: []
norm: rms
glu_activation: silu
scale_embedding: false
softmax_gate: true
at_size:  # A narrower GLU offsets the larger mixer, for about as many parameters as tnl has.
  tiny: {intermediate_size: 320}
  20m: {intermediate_size: 576}
  50m: {intermediate_size: 1152}
  125m: {intermediate_size: 1728}
  200m: {intermediate_size: 2432}
  0.4b: {intermediate_size: 2432}
  1b: {intermediate_size: 4864}
  3b: {intermediate_size: 6656}
  # These depths are no multiples of four, and serving engines need whole groups of layers. Ling 3.0 has groups of six.
  7b: {intermediate_size: 9088, mixers: [kda, kda, kda, kda, kda, mla]}
  15b: {intermediate_size: 12800, mixers: [kda, kda, kda, kda, kda, mla]}
