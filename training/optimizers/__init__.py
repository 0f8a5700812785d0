"""Optimizers, which update one rank's shard of the weights. `base.py` has their interface."""
