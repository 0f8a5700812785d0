# Gated DeltaNet in every layer, in Qwen3.5's block.
mixers: [delta]
lrpe_layers: []
norm: rms
glu_activation: silu
scale_embedding: false
at_size:  # A narrower GLU offsets the larger mixer, for about as many parameters as tnl has.
  tiny: {intermediate_size: 352}
  50m: {intermediate_size: 1344}
  125m: {intermediate_size: 1856}
  200m: {intermediate_size: 2560}
  0.4b: {intermediate_size: 2560}
  1b: {intermediate_size: 4992}
  3b: {intermediate_size: 6912}
  7b: {intermediate_size: 9728}
  15b: {intermediate_size: 13696}
