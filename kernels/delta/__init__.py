"""Implements the gated delta rule in PyTorch and in Triton. `reference.py` defines it.

A call goes from `../delta_rule.py` through `op.py` to `chunked.py` for PyTorch, or to `launcher.py` for Triton.
`passes.py` has the formulas, and the interface that both of those implement.
"""
