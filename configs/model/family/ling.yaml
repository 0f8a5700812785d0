# Lightning Attention in every layer, in Ling 2.6's block, which vLLM and SGLang serve.
mixers: [ling]
lrpe_layers: []
norm: rms
glu_activation: silu
scale_embedding: false
at_size:  # A narrower GLU offsets the wider gate, for about as many parameters as tnl has.
  tiny: {intermediate_size: 368, num_attention_heads: 2}  # vLLM needs heads of 64 or more.
  50m: {intermediate_size: 1344}
  125m: {intermediate_size: 1856}
  200m: {intermediate_size: 2560}
  0.4b: {intermediate_size: 2560}
  1b: {intermediate_size: 4992}
  3b: {intermediate_size: 6912}
  7b: {intermediate_size: 9728}
  15b: {intermediate_size: 13696}
