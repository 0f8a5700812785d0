# The windowed family with sparse attention in place of the window, so that it can retrieve from the whole context.
mixers: [linear, linear, sparse, linear]
lrpe_layers: []
short_conv: 4
queries_per_key: 2
qk_norm: true
softmax_gate: true
rotary_fraction: 0  # A far key then scores the same at any distance. The other layers supply the order.
at_size:
  tiny:  # The budget is the default sequence length.
    sparse_window: 128
    sparse_picks: 8
    sparse_block: 16
