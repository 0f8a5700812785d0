"""Gated linear attention: `S_t = diag(a_t) S_{t-1} + k_t^T v_t`, with a decay for each channel of the keys.

A call goes from `../attention.py` to `op.py`, and on to `chunked.py` for PyTorch or `launcher.py` for Triton.

Within a chunk, token i reads token j < i with the score `sum_c q_ic k_jc a_(j+1)c ... a_ic`. To make that a
matmul without dividing by a decay, the pairs are sorted into *levels*. Those of level l lie in the two halves of one
block of `2^(l+1)` tokens. The block's middle splits their decay into a factor for each of them, and neither is above 1:

    x_t = q_t exp(sum of log a from the middle up to t)        in a later half
    x_t = k_t exp(sum of log a after t, up to the middle)      in an earlier half
    scores of the level = x x^T

Each sum is a matmul of the logs with a matrix of ones and zeros, the level's *spans*. None is a difference of two
larger sums, so a weak decay stays precise beside a reset. The logs' gradient is the matmul with its transpose.
"""
