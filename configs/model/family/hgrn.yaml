mixers: [hgrn]
lrpe_layers: []
at_size:
  tiny:
    intermediate_size: 400  # This makes up for the gate that linear attention has.
