# Ling 3.0's architecture: KDA, and gated latent attention in every fourth layer.
mixers: [kda, kda, kda, mla]
lrpe_layers: []
norm: rms
glu_activation: silu
scale_embedding: false
softmax_gate: true
at_size:  # A narrower GLU offsets the larger mixer, for about as many parameters as tnl has.
  tiny: {intermediate_size: 320}
  50m: {intermediate_size: 1152}
  0.4b: {intermediate_size: 2432}
  1b: {intermediate_size: 4864}
  3b: {intermediate_size: 6656}
  7b: {intermediate_size: 9344}
  15b: {intermediate_size: 13184}
