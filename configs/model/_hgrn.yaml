mixers: [hgrn]
lrpe_layers: []
