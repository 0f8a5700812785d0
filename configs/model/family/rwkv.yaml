# RWKV-4's time mixing in every layer, with tnl's GLU instead of its channel mixing.
mixers: [rwkv]
lrpe_layers: []
at_size:
  tiny: {intermediate_size: 400}  # This gives about as many parameters as tnl has.
