"""Objectives, which turn a micro-batch's hidden states into the loss to minimise. `base.py` has their interface."""
