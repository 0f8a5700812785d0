"""Short causal convolutions of each channel: one after an RMS norm, and one before SiLU.

op.py                  the norm with its convolution, and its backward pass
reference.py           both of those passes in PyTorch, and the plain convolution
norm_conv_triton.py    both in Triton. The FP8 sublayers launch them too
silu_conv.py           the convolution with SiLU as an op, and its passes in PyTorch
silu_conv_parts.py     the parts of its result, and what is done to their heads
silu_conv_triton.py    its passes in Triton
"""
