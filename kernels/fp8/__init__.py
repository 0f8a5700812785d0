"""Fused sublayers whose matmuls run in FP8, without delayed scaling. See docs/guides/precision.md.

projection.py, output.py, gated_unit.py, loss.py   the sublayers, each with its backward pass
normed.py                                          their input, with or without a short convolution
context.py                                         what the sublayers of one model share
reference.py, launcher.py                          the steps that they are made of, in PyTorch and in Triton
matrix.py                                          an FP8 matrix and its scale
"""
