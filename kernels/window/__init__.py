"""Softmax attention with a window and grouped queries, and what comes before it.

heads.py, heads_triton.py   the norm and the rotation of q and k
history.py                  the keys and values from before a pass, joined to its own
attention.py                the op
attention_triton.py         both its passes in Triton
blockwise.py                both its passes in PyTorch, for a CPU
"""
