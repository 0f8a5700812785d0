# The strongest baseline: LLaMA with full attention, and every other improvement of the windowed family.
mixers: [softmax]
lrpe_layers: []
norm: rms
glu_activation: silu
short_conv: 4
queries_per_key: 2
qk_norm: true
softmax_gate: true
