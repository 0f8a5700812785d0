"""Ops on each token alone: the GLU, relative positions, and the head with its loss."""
