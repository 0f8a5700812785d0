"""Ops on each token alone: the GLU, the gated norm, relative positions, and the head with its loss."""
