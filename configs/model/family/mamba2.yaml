# Mamba-2 in every layer, each with a GLU, as in Granite 4.0.
mixers: [mamba2]
lrpe_layers: []
norm: rms
glu_activation: silu
scale_embedding: false
at_size:  # A narrower GLU offsets the larger mixer, for about as many parameters as tnl has.
  tiny: {intermediate_size: 288}
  20m: {intermediate_size: 512}
  50m: {intermediate_size: 1088}
  125m: {intermediate_size: 1536}
  200m: {intermediate_size: 2176}
  0.4b: {intermediate_size: 2176}
  1b: {intermediate_size: 4224}
  3b: {intermediate_size: 6016}
  7b: {intermediate_size: 8192}
  15b: {intermediate_size: 11904}
