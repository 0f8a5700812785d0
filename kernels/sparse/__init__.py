"""Sparse softmax attention: a query sees its recent keys, and a few far blocks of keys that it picks.

budget.py                           which keys are recent, and where the far blocks lie
selection.py, selection_triton.py   the selector, which scores every far key in 8 bits
attention.py, attention_triton.py   attention for given picks, from this or any other selector
pairs.py                            the picks sorted by block, as the Triton kernels take them
step.py, step_triton.py             attention for one new token of each sequence, over a preallocated KV cache
reference.py                        both steps in fp64, for the tests
"""
