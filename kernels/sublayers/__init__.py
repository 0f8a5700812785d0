"""Fused sublayers: a block's matmuls, each joined with the norm, activation or residual sum next to it.

The same code runs in the model's dtype and in FP8. docs/guides/precision.md explains the FP8 scales.

projection.py, output.py, gated_unit.py   the sublayers, each with its backward pass
followers.py                              the ops that can join the projection before them
loss.py                                   the head and its cross-entropy
normed.py                                 a sublayer's input, with or without a short convolution
context.py                                how the operands are stored in each precision
matrix.py                                 an operand, with its layouts and its scale
reference.py, launcher.py                 the steps of the sublayers, in PyTorch and in Triton
"""
