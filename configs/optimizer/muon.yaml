# Muon for the blocks' matrices. The norm of its update does not depend on the gradient's, so it needs no clipping.
kind: muon
clip: 0.0
