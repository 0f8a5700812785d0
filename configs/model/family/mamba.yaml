# Mamba in every layer, each with a GLU, as in Jamba.
mixers: [mamba]
lrpe_layers: []
at_size:  # A narrower GLU offsets the larger mixer, for about as many parameters as tnl has.
  tiny: {intermediate_size: 272}
  20m: {intermediate_size: 576}
  50m: {intermediate_size: 1088}
  125m: {intermediate_size: 1536}
  200m: {intermediate_size: 2048}
  0.4b: {intermediate_size: 2048}
  1b: {intermediate_size: 4096}
  3b: {intermediate_size: 5760}
  7b: {intermediate_size: 7936}
  15b: {intermediate_size: 11520}
