# Lightning Attention with a short convolution, and softmax attention over a window in every fourth layer.
mixers: [linear, linear, softmax, linear]
lrpe_layers: []
short_conv: 4
window: 2048
queries_per_key: 2  # This offsets the gate, for about as many parameters as tnl has.
qk_norm: true
softmax_gate: true
at_size:
  tiny:
    window: 256  # The window is the default sequence length.
