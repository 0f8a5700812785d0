# Gated linear attention in every layer.
mixers: [gla]
lrpe_layers: []
at_size:
  tiny: {intermediate_size: 400}  # This gives about as many parameters as tnl has.
