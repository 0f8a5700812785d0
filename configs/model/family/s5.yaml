# S5 in every layer.
mixers: [s5]
lrpe_layers: []
at_size:
  tiny: {intermediate_size: 400}  # This gives about as many parameters as tnl has.
