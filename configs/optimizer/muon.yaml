# Muon for the blocks' matrices. Its update has one size whatever the gradient's, so it needs no clipping.
kind: muon
clip: 0.0
